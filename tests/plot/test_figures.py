"""The values that the figures show, and their rendering for every kind of binning."""

import io
import subprocess
import sys
from dataclasses import replace

import hist
import matplotlib as mpl
import matplotlib.pyplot as plt
import mplhep
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import sparse

import hepunfold as hu
from hepunfold import plot
from tests.cases.reports import (
    ETA_AXIS,
    PT_AXIS,
    build_irregular_binning,
    build_systematics,
    simulate_2d_response,
    simulate_data,
    simulate_response,
    zero_bin_efficiency,
)

RESPONSE, DATA = simulate_response(1), simulate_data(2, slope=35)


@pytest.fixture(scope="module")
def result():
    return hu.Unfolder(RESPONSE, "ibu", systematics=build_systematics(250)).unfold(DATA)


def get_step_values(drawn, label, panel_index=0):
    return drawn.artists[label][panel_index].get_data().values


def render_png(drawn):
    stream = io.BytesIO()
    drawn.save(stream, format="png", dpi=30)
    return stream.getvalue()


def test_spectrum_shows_values_prediction_and_ratio(result):
    density, truth = result.normalized().density(), RESPONSE.truth.values()
    drawn = plot.spectrum(density, {"Pythia": RESPONSE.truth}, ax=Figure())
    x, y = drawn.artists["Data"][0].lines[0].get_data()
    assert (x, y) == (pytest.approx(PT_AXIS.centers), pytest.approx(density.values))
    expected = truth / truth.sum() / PT_AXIS.widths
    assert get_step_values(drawn, "Pythia") == pytest.approx(expected)
    assert get_step_values(drawn, "Pythia", 1) == pytest.approx(expected / density.values)


def test_spectrum_band_shows_asymmetric_interval():
    result = hu.Unfolder(hu.Response.from_matrix([[0.9]]), "profile").unfold([3])
    band = plot.spectrum(result, ax=Figure()).artists["Total uncertainty"][0]
    y = band.get_paths()[0].vertices[:, 1]
    # The profile-likelihood interval for three counts is 1.58 to 5.08.
    assert (0.9 * y.min(), 0.9 * y.max()) == pytest.approx((1.58, 5.08), abs=0.01)


def test_spectrum_rejects_transposed_prediction():
    response = simulate_2d_response(1, 50_000)
    result = hu.Unfolder(response, "ibu").unfold(response.measured)
    with pytest.raises(hu.InputError, match="truth side"):
        plot.spectrum(result, response.truth.values().T, ax=Figure())


def test_spectrum_normalizes_prediction_in_each_slice():
    response = simulate_2d_response(1, 50_000)
    result = hu.Unfolder(response, "ibu").unfold(response.measured).normalized("eta")
    drawn = plot.spectrum(result, response.truth, ax=Figure())
    assert [axes.texts[0].get_text()[:3] for axes in drawn.axes[::2]] == ["0 ≤", "0.8", "1.6"]
    assert get_step_values(drawn, "Prediction", 2) == pytest.approx(result.values[1])
    single_panel = plot.spectrum(result, response.truth, ax=Figure().subplots())
    assert get_step_values(single_panel, "Prediction") == pytest.approx(result.values.ravel())


@pytest.fixture(scope="module")
def sliced_result():
    pt_axis = hist.axis.Variable([200, 350, 700], label="Jet $p_T$ [GeV]")
    response = hu.Response.from_matrix(np.eye(6))
    result = hu.Unfolder(response, "invert").unfold([9000, 8000, 7000, 90, 80, 70])
    return replace(result, binning=hu.Binning.of([pt_axis, ETA_AXIS]))


def test_slices_share_y_scale_and_joined_results_do_not(sliced_result):
    main, ratio, other_main, other_ratio = plot.spectrum(sliced_result, ax=Figure()).axes
    assert (main.get_ylim(), ratio.get_ylim()) == (other_main.get_ylim(), other_ratio.get_ylim())
    assert main.get_yscale() == "log"
    assert main.texts[0].get_text() == "200 ≤ Jet $p_T$ < 350 GeV"
    parts = {"pt": sliced_result.project(0), "eta": sliced_result.project(1).normalized()}
    first, second = plot.spectrum(hu.join_results(parts), ratio_label=None, ax=Figure()).axes
    assert first.get_ylim()[1] > 1000 * second.get_ylim()[1]
    assert (first.get_ylabel(), second.get_ylabel()) == ("Entries", "Fraction of entries")


@pytest.mark.parametrize("experiment", ["cms", "atlas", "own"])
def test_experiment_label_overlaps_no_title(sliced_result, experiment):
    drawn = plot.uncertainties(sliced_result, ax=Figure())
    axes, (title,) = drawn.axes[0], drawn.axes[0].texts
    if experiment == "own":
        drawn.add_label("CMS Simulation Preliminary, 138 fb^{-1} (13 TeV)")
    else:
        getattr(mplhep, experiment).label("Work in progress", lumi=138, ax=axes)
    drawn.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in axes.texts[1:] if text.get_text()]
    assert boxes and not title.get_window_extent().count_overlaps(boxes)
    assert not drawn.figure.legends[0].get_window_extent().count_overlaps(boxes)


def test_matrix_shows_ranges_of_slices(sliced_result):
    (axes,) = plot.correlation(sliced_result, ax=Figure()).axes
    labels = [label.get_text().replace("\N{EN DASH}", "-") for label in axes.get_xticklabels()]
    assert (labels, list(axes.get_xticks())) == (["200-350", "350-700"], [1, 4])
    assert axes.get_xlabel() == "Jet $p_T$ [GeV]\nWithin each: 0 ≤ $|\\eta|$ < 2.4"


def test_uncertainty_components_sum_in_quadrature_to_total(result):
    drawn = plot.uncertainties(result, ax=Figure())
    total, *components = (get_step_values(drawn, label) for label in drawn.artists)
    assert len(components) == 8
    assert total == pytest.approx(100 * result.errors / result.values)
    assert np.linalg.norm(components, axis=0) == pytest.approx(total)


def test_impacts_are_ranked_and_signed(result):
    drawn = plot.pulls(result, bin=3, ax=Figure())
    assert drawn.axes[0].get_yticklabels()[0].get_text() == "norm 0"
    up, down = (drawn.artists[label][0][0].get_width() for label in ("Up", "Down"))
    assert (up, down) == pytest.approx((100 / 1.02 - 100, 100 / 0.98 - 100))


def test_pulls_are_drawn_for_likelihood_method():
    result = hu.Unfolder(RESPONSE, "profile", systematics=build_systematics()).unfold(DATA)
    drawn = plot.pulls(result, ax=Figure())
    names = [label.get_text() for label in drawn.axes[0].get_yticklabels()]
    pulls = drawn.artists["pulls"][0].lines[0].get_xdata()
    assert list(pulls) == pytest.approx([result.pulls[name][0] for name in names])


def test_response_heatmap_shows_migration_percentages():
    percentages = plot.response(RESPONSE, ax=Figure()).artists["cells"][0].get_array().filled(0)
    assert percentages == pytest.approx(100 * RESPONSE.matrix / RESPONSE.efficiency)


def test_efficiency_plot_shows_purity():
    drawn = plot.efficiency(RESPONSE, ax=Figure())
    assert get_step_values(drawn, "Purity") == pytest.approx(RESPONSE.purity)


def test_corner_regions_contain_their_posterior_probability():
    result = hu.Unfolder(RESPONSE, "fbu").unfold(DATA)
    axes = plot.corner(result, bins=[1, 2], truth=RESPONSE.truth / 5, ax=Figure()).axes[1]
    regions = [contours.get_paths()[0] for contours in axes.collections]
    fractions = [region.contains_points(result.samples[:, 1:3]).mean() for region in regions]
    assert fractions == pytest.approx([0.95, 0.68], abs=0.015)


def test_corner_outlines_contain_the_probability_of_the_compared_result():
    result, other = (hu.Unfolder(RESPONSE, "fbu").unfold(DATA * factor) for factor in (1, 1.02))
    drawn = plot.corner(result, bins=[1, 2], compare={"other": other}, ax=Figure())
    outlines = drawn.artists["other"][1].get_paths()
    fractions = [outline.contains_points(other.samples[:, 1:3]).mean() for outline in outlines]
    assert fractions == pytest.approx([0.95, 0.68], abs=0.015)
    with pytest.raises(hu.InputError, match=r"compare\['other'\] has .* units"):
        plot.corner(result, compare={"other": other.normalized()}, ax=Figure())


def test_large_response_is_drawn_in_blocks():
    response = hu.Response(sparse.eye_array(20_000, 2000) * 50, truth=np.full(2000, 100))
    (image,) = plot.response(response, efficiency=True, ax=Figure()).artists["cells"]
    rows, columns = np.nonzero(image.get_array().filled(0) == 50)
    assert image.get_extent() == [-0.5, 1999.5, -0.5, 19_999.5]
    assert (rows == columns // 10).all() and len(columns) == image.get_array().shape[1]


def build_steep_response():
    matrix = np.exp(-(np.subtract.outer(np.arange(400), np.arange(400)) ** 2.0)) / 2
    return hu.Response.from_matrix(matrix, truth=np.geomspace(1e12, 1e3, 400))


def build_3d_response():
    axes = [hist.axis.Regular(5, 0, 1, name=name, label="$\\invalid{") for name in "xyz"]
    columns = tuple(np.random.default_rng(0).random((3, 5000)))
    return hu.Response.empty(axes, axes).fill(columns, columns)


def build_category_response():
    flavors = hist.axis.StrCategory(["$b", "_c", "1-2"], name="flavor")
    return hu.Response(hist.Hist(flavors, hist.axis.StrCategory(flavors), data=np.eye(3) * 90 + 9))


RESPONSE_BUILDERS = {
    "flow_and_zero_efficiency": lambda: zero_bin_efficiency(simulate_response(1, flow=True)),
    "irregular_2d": lambda: simulate_2d_response(1, 50_000, binning=build_irregular_binning()),
    "single_tiny_bin": lambda: hu.Response.from_matrix([[0.5]], truth=[1e-38]),
    "steep_400_bins": build_steep_response,
    "invalid_labels_3d": build_3d_response,
    "categories": build_category_response,
}


@pytest.mark.parametrize("case", RESPONSE_BUILDERS)
def test_all_figures_render_for_binning(case):
    response = RESPONSE_BUILDERS[case]()
    unfolder = hu.Unfolder(response, "ibu", systematics=[hu.Systematic("$\\invalid$", scale=0.1)])
    counts = response.simulation.measured
    data = unfolder.read(counts, cov=np.diag(counts**2 / 100))
    result = unfolder.unfold(data)
    assert plot.detector_level(unfolder, data, result, ax=Figure()).artists["Signal"]
    figures = [
        plot.spectrum(result, {"_$x^$": response.simulation.truth}, ax=Figure()),
        plot.corner(result, bins=[int(np.nanargmax(result.values))], ax=Figure()),
        *(draw(result, ax=Figure()) for draw in (plot.correlation, plot.uncertainties, plot.pulls)),
        *(draw(response, ax=Figure()) for draw in (plot.response, plot.efficiency)),
    ]
    assert all(render_png(drawn).startswith(b"\x89PNG") for drawn in figures)


def test_user_axes_are_used_without_changing_global_state(result):
    with plt.style.context(mplhep.style.ROOT):
        rc_params, figure_numbers = dict(mpl.rcParams), plt.get_fignums()
        axes = Figure().subplots(2)
        assert plot.spectrum(result, ax=axes).axes == list(axes)
        assert (dict(mpl.rcParams), plt.get_fignums()) == (rc_params, figure_numbers)


def test_default_figure_is_registered_with_pyplot(result):
    figure = plot.correlation(result).figure
    assert figure.number in plt.get_fignums()
    plt.close(figure)


def test_wrong_axes_count_raises_input_error(result):
    with pytest.raises(hu.InputError, match="8 by 8 panels"):
        plot.corner(result, ax=Figure().subplots(2))


def test_html_tables_escape_bin_labels():
    axis = hist.axis.StrCategory(["<b>", "c"])
    response = hu.Response(hist.Hist(axis, hist.axis.StrCategory(axis), data=np.eye(2) * 900 + 90))
    unfolder = hu.Unfolder(response, "invert")
    result, study = unfolder.unfold([99, 99]), hu.studies.refolding(unfolder, [99, 99])
    for html in (response._repr_html_(), result._repr_html_(), study._repr_html_()):
        assert "<td>&lt;b&gt;</td>" in html


def test_package_import_does_not_load_slow_libraries():
    modules = {"matplotlib", "jinja2", "uproot", "yaml"}
    code = f"import sys, hepunfold; print({modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
