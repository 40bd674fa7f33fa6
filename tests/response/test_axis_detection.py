"""The assignment of a migration histogram's axes to the measured and the truth side."""

import hist
import numpy as np
import pytest

import hepunfold as hu
from tests.cases.sample import generate_sample
from tests.response.helpers import build_response


@pytest.mark.parametrize("form", ["truth", "misses", "measured", "fakes"])
@pytest.mark.parametrize("bin_counts", [(5, 3), (6, 3)])
def test_transposed_rectangular_matrix_is_detected_from_any_total(form, bin_counts):
    histograms = generate_sample(bin_counts=bin_counts).fill_histograms()
    with pytest.raises(hu.InputError, match=r"transposed.*truth_axes=0"):
        hu.Response(histograms["migration"].project(1, 0), **{form: histograms[form]})


@pytest.mark.parametrize(
    "labels",
    [
        ("pt_gen", "pt_reco"),
        ("ptgen", "ptrec"),
        ("True p_{T}", "Measured p_{T}"),
        ("GenPt", "RecoPt"),
    ],
)
def test_transposed_matrix_is_detected_from_axis_labels(labels):
    axes = [hist.axis.Regular(2, 0, 2, label=label) for label in labels]
    migration = hist.Hist(*axes).fill([0, 0, 1], [0, 1, 1])

    with pytest.raises(hu.InputError, match=r"transposed.*truth_axes=0"):
        hu.Response(migration)
    for truth_axes in (0, "x", [-2], np.array([0])):
        assert hu.Response(migration, truth_axes=truth_axes).matrix.tolist() == [[0.5, 0], [0.5, 1]]


def test_truth_axes_selects_interleaved_axes_by_name():
    migration = generate_sample((2, 2)).fill_histograms()["migration"]
    interleaved = migration.project("t0", "x0", "t1", "x1")
    assert hu.Response(interleaved, truth_axes=["t0", "t1"]) == hu.Response(migration)


def test_odd_axis_count_requires_truth_axes():
    migration = generate_sample((2, 1)).fill_histograms()["migration"]
    with pytest.raises(hu.InputError, match="truth_axes"):
        hu.Response(migration)


def test_totals_unflatten_matrix_in_fortran_order():
    sample = generate_sample((2, 2))
    histograms = sample.fill_histograms()
    flat_counts = histograms["migration"].values().reshape(12, 6, order="F")

    for migration in (flat_counts, (flat_counts, np.arange(13.0), np.arange(7.0))):
        response = build_response(histograms | {"migration": migration}, "truth", "measured")
        assert response == sample.fill_response()
        assert response.truth.axes.name == ("t0", "t1")
    with pytest.raises(hu.InputError, match="flow=False"):
        hu.Response(flat_counts, truth=histograms["truth"], flow=True)


@pytest.mark.parametrize(("matrix_bins", "total_bins"), [((4, 3), (8, 6)), ((8, 6), (4, 3))])
def test_matrix_and_totals_are_merged_to_coarser_binning(matrix_bins, total_bins):
    histograms = generate_sample(bin_counts=total_bins).fill_histograms()
    histograms["migration"] = generate_sample(bin_counts=matrix_bins).fill_histograms()["migration"]
    expected = generate_sample(bin_counts=(4, 3)).fill_response()
    assert build_response(histograms, "truth", "measured") == expected
