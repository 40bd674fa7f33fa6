"""Densities, and weighted histograms without variances, are never taken for event counts."""

import json

import hist
import numpy as np
import pytest
import uhi.io.json
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu

EDGES_BY_NAME = {
    "variable": np.array([0, 0.5, 1, 2, 3, 5, 8]),
    "wide": np.array([0.0, 10, 20, 35, 50, 80, 150]),
    "uniform": np.linspace(0, 120, 7),
    "narrow": np.linspace(0, 0.6, 7),
}
STORAGE_FORMS = ["memory", "json", "root", "numpy"]


@pytest.fixture(params=EDGES_BY_NAME)
def edges(request):
    return EDGES_BY_NAME[request.param]


def simulate_events(edges, event_count, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.exponential(edges[-1] / 3, event_count)
    return truth * rng.normal(1, 0.1, event_count), truth


def create_unfolder(edges, **options):
    response = hu.Response.empty(edges, edges).fill(*simulate_events(edges, 50_000, seed=1))
    return hu.Unfolder(response, "invert", **options)


def draw_counts(edges, seed=0):
    return np.histogram(simulate_events(edges, 5000, seed)[0], edges)[0]


def create_histogram(edges, values, variances):
    return hist.Hist(
        hist.axis.Variable(edges), storage="weight", data=np.stack([values, variances], -1)
    )


def store_histogram(histogram, form, directory):
    """Return `histogram` as a source in one of the `STORAGE_FORMS`."""
    if form == "json":
        (directory / "h.json").write_text(json.dumps(histogram, default=uhi.io.json.default))
        return str(directory / "h.json")
    if form == "root":
        with uproot.recreate(directory / "h.root") as file:
            file["h"] = histogram
        return f"{directory}/h.root:h"
    return histogram.to_numpy() if form == "numpy" else histogram


@pytest.mark.parametrize("has_edges", [True, False])
@pytest.mark.parametrize("form", ["density", "per_width", "per_width_float32", "fractions"])
def test_normalized_data_are_refused(edges, form, has_edges):
    counts, widths = draw_counts(edges), np.diff(edges)
    values = {
        "density": counts / widths / counts.sum(),
        "per_width": counts / widths,
        "per_width_float32": np.float32(counts / widths),
        "fractions": counts / counts.sum(),
    }[form]
    unfolder = create_unfolder(edges)
    with pytest.raises(hu.InputError, match=r"density|normalized"):
        unfolder.unfold((values, edges) if has_edges else values)
    with pytest.raises(hu.InputError, match=r"density|normalized"):
        unfolder.unfold_many([values])


@pytest.mark.parametrize("name", ["variable", "wide"])
def test_density_with_errors_is_refused_for_unequal_bins(name):
    edges = EDGES_BY_NAME[name]
    counts, factors = draw_counts(edges), 0.0123 / np.diff(edges)
    density = create_histogram(edges, counts * factors, counts * factors**2)
    with pytest.raises(hu.InputError, match="data is a density"):
        create_unfolder(edges).unfold(density)
    with pytest.raises(hu.InputError, match="data is a density"):
        create_unfolder(edges).unfold(1000 * density.values())
    with pytest.raises(hu.InputError, match="background is a density"):
        create_unfolder(edges, background=density)


def test_density_simulation_is_refused(edges):
    measured, truth = simulate_events(edges, 50_000)
    migration = np.histogram2d(measured, truth, [edges, edges])
    with pytest.raises(hu.InputError, match=r"density|normalized"):
        hu.Response(np.histogram2d(measured, truth, [edges, edges], density=True))
    with pytest.raises(hu.InputError, match="truth is a density"):
        hu.Response(migration, truth=np.histogram(truth, edges)[0] / np.diff(edges))


@pytest.mark.parametrize("seed", range(5))
def test_counts_expectations_and_cross_sections_are_accepted(edges, seed):
    unfolder, counts = create_unfolder(edges), draw_counts(edges, seed)
    expected = unfolder.unfold((counts, edges)).values
    for factor in (0.2, 1 / 3, 1.37):
        asimov = factor * counts
        for data in (asimov, hist.Hist(hist.axis.Variable(edges), data=asimov)):
            assert_allclose(unfolder.unfold(data).values, factor * expected)
    for factor in (1e-6, 0.3, 1 / counts.sum()):
        values, variances = factor * counts, factor**2 * counts
        cross_section = create_histogram(edges, values, variances)
        assert_allclose(unfolder.unfold(cross_section).values, factor * expected)
        assert_allclose(unfolder.unfold(values, cov=np.diag(variances)).values, factor * expected)


@pytest.mark.parametrize("form", STORAGE_FORMS)
@pytest.mark.parametrize("weight", [0.0137, 0.7, 25])
def test_lost_variances_are_refused(tmp_path, form, weight):
    edges = EDGES_BY_NAME["wide"]
    measured, truth = simulate_events(edges, 20_000)
    spectrum = hist.Hist.new.Var(edges).Double().fill(measured, weight=weight)
    source = store_histogram(spectrum, form, tmp_path)
    with pytest.raises(hu.InputError, match="Weight"):
        create_unfolder(edges).unfold(source)
    with pytest.raises(hu.InputError, match="Weight"):
        create_unfolder(edges, background=source)
    create_unfolder(edges).unfold(source, cov=np.diag(weight * spectrum.values()))

    matrix = hist.Hist.new.Var(edges).Var(edges).Double().fill(measured, truth, weight=weight)
    response = hu.Response(store_histogram(matrix, form, tmp_path))
    with pytest.raises(hu.InputError, match="Weight"):
        hu.Unfolder(response, "invert")
    hu.Unfolder(response, "invert", response_errors=None)


@pytest.mark.parametrize("form", STORAGE_FORMS)
def test_unweighted_histogram_has_poisson_errors(tmp_path, form):
    edges = EDGES_BY_NAME["wide"]
    spectrum = hist.Hist.new.Var(edges).Double().fill(simulate_events(edges, 5000)[0])
    unfolder = hu.Unfolder(hu.Response.from_matrix((np.eye(6), edges, edges)), "invert")
    result = unfolder.unfold(store_histogram(spectrum, form, tmp_path))
    assert_allclose(result.errors, np.sqrt(spectrum.values()))


@pytest.mark.parametrize("factor", [1, 0.5])
def test_lost_variances_are_found_for_each_category(tmp_path, factor):
    edges = EDGES_BY_NAME["wide"]
    measured, truth = simulate_events(edges, 5000)
    matrix = hist.Hist.new.StrCat(["data", "mc"], name="dataset").Var(edges).Var(edges).Double()
    matrix.fill("data", measured, truth).fill("mc", measured, truth, weight=0.37)
    source = store_histogram(matrix, "json", tmp_path)
    hu.Unfolder(hu.Response(source, select={"dataset": {"data": factor}}), "invert")
    with pytest.raises(hu.InputError, match="Weight"):
        hu.Unfolder(hu.Response(source, select={"dataset": {"mc": factor}}), "invert")

    source = store_histogram(matrix.project(0, 1), "json", tmp_path)
    create_unfolder(edges).unfold(hu.select(source, dataset={"data": factor}))
    with pytest.raises(hu.InputError, match="Weight"):
        create_unfolder(edges).unfold(hu.select(source, dataset={"mc": factor}))


def test_yaml_scale_does_not_restore_lost_variances(run_analysis, assert_refused, tmp_path):
    edges = np.array([0, 10, 20, 40, 100])
    weighted = hist.Hist.new.Var(edges).Double().fill(simulate_events(edges, 500)[0], weight=0.37)
    source = store_histogram(weighted, "root", tmp_path)
    outcome = run_analysis(background=f"{{qcd: {{histogram: '{source}', scale: 0.5}}}}")
    assert_refused(outcome, "Sumw2")
