"""Channels of different luminosity: their sum, and the refusal if it is not given."""

import pickle

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.toy_problems import (
    assert_not_inflated,
    build_matrix,
    build_unfolder,
    draw_response,
)

TRUTH = 4000 * np.exp(-np.arange(6) / 3)
SLOPE = np.linspace(0.6, 1.6, 6)
MATRICES = {"ee": build_matrix(6, 6, 0.6, 0.5), "mumu": build_matrix(6, 12, 0.3)}


def build_responses(truth=TRUTH):
    return {name: hu.Response.from_matrix(item, truth=truth) for name, item in MATRICES.items()}


def fold_channels(factors, truth=TRUTH):
    return {
        name: factor * MATRICES[name] @ truth
        for name, factor in zip(MATRICES, factors, strict=True)
    }


@pytest.mark.parametrize("method", ["profile", "fbu", "ibu", "invert", "bin_by_bin", "svd"])
def test_channels_with_different_luminosities(rng, method):
    axis, counts = hist.axis.Regular(5, 0, 10), {"2016": 3600, "2017": 4100, "2018": 6000}
    responses, data = {}, {}
    for year, count in counts.items():
        truth = rng.uniform(0, 10, 100_000)
        response = hu.Response.empty(axis, axis)
        responses[year] = response.fill(rng.normal(truth, 0.4), truth, weight=count / truth.size)
        data[year] = hist.Hist(axis).fill(rng.normal(rng.uniform(0, 10, rng.poisson(count)), 0.4))
    batch = {year: histogram.values()[None] for year, histogram in data.items()}
    with pytest.raises(hu.InputError, match=r"'2016' is 0\.\d+ times that of '2018'.*luminosity="):
        build_unfolder(responses, method).unfold(data)
    with pytest.raises(hu.InputError, match="luminosity"):
        build_unfolder(responses, method).unfold_many(batch)

    unfolder = build_unfolder(responses, method, luminosity={"2016": 36, "2017": 41, "2018": 60})
    result, expected = unfolder.unfold(data), sum(counts.values())
    assert abs(result.values.sum() - expected) <= 3.5 * expected**0.5
    assert_not_inflated([result.cov.sum() ** 0.5], expected**0.5)
    assert_allclose(unfolder.unfold_many(batch).values[0], result.values, rtol=0.01)
    assert unfolder.problem.simulated_truth.sum() == pytest.approx(expected)


@pytest.mark.parametrize("fake_model", ["share", "bin", "subtract"])
@pytest.mark.parametrize("method", ["profile", "ibu", "invert"])
def test_split_dataset_equals_the_whole(method, fake_model):
    """Two years with 30% and 70% of the data and the simulation have the errors of their sum."""
    cells = 3 * MATRICES["mumu"] * TRUTH
    totals = {"misses": 3 * TRUTH - cells.sum(0), "fakes": np.linspace(900, 100, 12)}
    data, fractions = (cells.sum(1) + totals["fakes"]) / 3, {"2017": 0.3, "2018": 0.7}

    def build_response(fraction):
        def weigh(values):
            histogram = hist.Hist(*(hist.axis.Regular(n, 0, 6) for n in values.shape), "weight")
            histogram[...] = np.stack([fraction * values] * 2, -1)
            return histogram

        return hu.Response(weigh(cells), **{key: weigh(item) for key, item in totals.items()})

    expected = hu.Unfolder(build_response(1), method, fake_model=fake_model).unfold(data)
    responses = {year: build_response(fraction) for year, fraction in fractions.items()}
    unfolder = hu.Unfolder(responses, method, fake_model=fake_model, luminosity=fractions)
    result = unfolder.unfold({year: fraction * data for year, fraction in fractions.items()})
    assert_allclose(result.values, expected.values, rtol=1e-3)
    for source in ("data", "response"):
        variances = (np.diag(item.uncertainties[source]) for item in (result, expected))
        assert_allclose(*variances, rtol=0.02)


@pytest.mark.parametrize("response_errors", ["full", "cells"])
def test_toy_errors_match_analytic_errors(rng, response_errors):
    responses = {name: draw_response(rng, matrix, TRUTH) for name, matrix in MATRICES.items()}
    unfolder = hu.Unfolder(
        responses, "ibu", luminosity={"ee": 1, "mumu": 4}, response_errors=response_errors
    )
    results = (
        unfolder.replace(errors=errors).unfold(fold_channels([0.2, 0.8]))
        for errors in ("analytic", "toys")
    )
    assert_allclose(*(np.diag(item.uncertainties["response"]) for item in results), rtol=0.15)


@pytest.mark.parametrize("is_tuple", [True, False])
def test_channels_of_one_year_share_its_luminosity(is_tuple, tmp_path):
    responses, data, luminosity = {"sideband": None}, {"sideband": [1000]}, {}
    for year, value in {"2017": 40, "2018": 60}.items():
        names = tuple(f"{flavor} {year}" for flavor in MATRICES)
        responses |= dict(zip(names, build_responses().values(), strict=True))
        data |= dict(zip(names, fold_channels([value / 100] * 2).values(), strict=True))
        luminosity[names if is_tuple else ", ".join(names)] = value
    background = {"sideband": {"top": [1000]}}
    unfolder = hu.Unfolder(responses, "profile", background=background, luminosity=luminosity)
    hu.save(unfolder, tmp_path / "unfolder.root")
    for restored in (hu.load(tmp_path / "unfolder.root"), pickle.loads(pickle.dumps(unfolder))):
        result = restored.unfold(data)
        assert_allclose(result.values, TRUTH, rtol=1e-5)
        assert result.settings["luminosity"] == 100


@pytest.mark.parametrize("scale", [0.003, 0.1, 1e4])
def test_one_dataset_is_never_refused(rng, scale):
    """The truth differs from the simulation, which has noise, and the efficiencies vary."""
    systematics = [
        hu.Systematic("id", scale={"ee": 0.15}),
        hu.Systematic("top", scale={"top": 0.3}),
    ]
    top = np.full(12, 500.01 * scale)
    for _ in range(50):
        responses = {
            name: draw_response(rng, matrix, max(scale, 0.1) * TRUTH)
            for name, matrix in MATRICES.items()
        }
        expected = fold_channels([np.exp(rng.normal(0, 0.15)), 1], scale * TRUTH * SLOPE)
        expected["mumu"] += top * np.exp(rng.normal(0, 0.26))
        background = {"mumu": {"top": top}}
        unfolder = hu.Unfolder(responses, "ibu", background=background, systematics=systematics)
        unfolder.read({name: rng.poisson(values) for name, values in expected.items()})


def test_channels_in_different_truth_ranges_are_not_refused():
    matrix, is_low = MATRICES["ee"], np.arange(6) < 3
    matrices = {"barrel": (matrix * is_low)[:5], "endcap": (matrix * ~is_low)[1:]}
    responses = {
        name: hu.Response.from_matrix(item, truth=TRUTH) for name, item in matrices.items()
    }
    data = {name: item @ (100 * TRUTH * SLOPE**3) for name, item in matrices.items()}
    assert_allclose(hu.Unfolder(responses, "invert").unfold(data).values, 100 * TRUTH * SLOPE**3)


def test_refusal_allows_for_systematics_and_correlations():
    data = fold_channels([80, 100], TRUTH * SLOPE)
    shared, muon = hu.Systematic("lumi", scale=0.1), hu.Systematic("id", scale={"mumu": 0.1})
    with pytest.raises(hu.InputError, match=r"'ee' is 0\.8 times"):
        hu.Unfolder(build_responses(), "ibu", systematics=[shared]).read(data)
    unfolder = hu.Unfolder(build_responses(), "ibu", systematics=[muon])
    hu.studies.bottom_line(unfolder, data)  # it removes the systematics
    cov = np.diag(data["ee"]) + 0.01 * np.outer(data["ee"], data["ee"])
    hu.Unfolder(build_responses(), "ibu").read(data, {"ee": cov})
    hu.Unfolder(build_responses(), "ibu", luminosity={"ee, mumu": 1}).read(data)


def test_refusal_with_more_truth_than_measured_bins():
    truth = np.full(30, 1000.0)
    matrices = {"2017": build_matrix(30, 5, 2), "2018": build_matrix(30, 6, 3)}
    responses = {
        name: hu.Response.from_matrix(item, truth=truth) for name, item in matrices.items()
    }
    data = {"2017": 0.7 * matrices["2017"] @ truth, "2018": matrices["2018"] @ truth}
    with pytest.raises(hu.InputError, match="luminosity"):
        hu.Unfolder(responses, "ibu").unfold(data)


@pytest.mark.parametrize(
    ("luminosity", "message"),
    [
        (140, "cross_section"),
        ({"ee": 1}, "no value for the channel 'mumu'"),
        ({"ee": 1, "mum": 1}, "mumu"),
        ({"ee": 1, "mumu": 0}, "positive number, not 0"),
        ({"ee": 1, "mumu": "2"}, "positive number"),
        ({"ee": 1, ("ee", "mumu"): 2}, "'ee' twice"),
    ],
)
def test_invalid_luminosity(luminosity, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Unfolder(build_responses(), "ibu", luminosity=luminosity)
