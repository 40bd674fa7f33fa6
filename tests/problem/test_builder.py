"""The backgrounds of a problem, and inputs whose variances are unknown."""

import hist
import numpy as np
import pytest

import hepunfold as hu
from tests.cases.sample import generate_sample
from tests.problem.helpers import COUNTS, DATA, FAKES, PROBABILITIES, TRUTH


def create_axes(shape):
    return [hist.axis.Regular(size, 0, 1) for size in shape]


def create_summed_histogram(counts):
    """Return the sum of two unweighted histograms, for which hist reports no variances."""
    axes, half = create_axes(counts.shape), counts // 2
    return hist.Hist(*axes, data=half) + hist.Hist(*axes, data=counts - half)


def create_weighted_histogram(values, variances):
    data = np.stack([values, variances], -1)
    return hist.Hist(*create_axes(values.shape), storage="weight", data=data)


def test_summed_unweighted_histograms_are_poisson_counts():
    def compute_covariance(convert):
        response = hu.Response(convert(COUNTS), truth=convert(TRUTH))
        unfolder = hu.Unfolder(response, "invert", background=convert(FAKES + 1))
        return unfolder.unfold(convert(DATA)).cov

    with pytest.warns(hu.UnfoldingWarning, match="unweighted counts"):
        covariance = compute_covariance(create_summed_histogram)
    assert covariance == pytest.approx(compute_covariance(np.array))


def test_matrix_without_variances_is_rejected_if_counts_have_common_factor():
    with pytest.raises(hu.InputError, match="squared weights"):
        hu.Unfolder(hu.Response(create_summed_histogram(COUNTS * 10)), "invert")


@pytest.mark.parametrize("method", ["fbu", "ibu"])
@pytest.mark.parametrize("event_weight", [1e-4, 1e-38])
def test_array_of_cross_sections_is_exact_response(method, event_weight):
    response = hu.Response(COUNTS * event_weight, truth=TRUTH * event_weight)
    with pytest.warns(hu.UnfoldingWarning, match="holds fractions"):
        result = hu.Unfolder(response, method).unfold(DATA)
    expected = hu.Unfolder(hu.Response.from_matrix(PROBABILITIES, truth=TRUTH), method).unfold(DATA)
    assert result.values == pytest.approx(expected.values)
    assert result.cov == pytest.approx(expected.cov)


def test_totals_and_backgrounds_without_squared_weights_are_not_poisson_counts():
    weight = 1e-6
    migration = create_weighted_histogram(COUNTS * weight, COUNTS * weight**2)
    truth = create_weighted_histogram(TRUTH * weight, TRUTH * weight)
    background = create_weighted_histogram(FAKES * weight, FAKES * weight)

    with pytest.warns(hu.UnfoldingWarning, match="background holds fractions"):
        unfolder = hu.Unfolder(hu.Response(migration, truth=truth), "invert", background=background)
    result = unfolder.unfold(create_weighted_histogram(DATA * weight, DATA * weight**2))

    exact_background = FAKES + 1e-9  # a non-integer array has no statistical uncertainty
    reference = hu.Unfolder(hu.Response(COUNTS, truth=TRUTH), "invert", background=exact_background)
    assert result.errors / weight == pytest.approx(reference.unfold(DATA).errors)


def test_expected_counts_with_long_tails_keep_poisson_variances():
    bins = np.arange(40)
    counts = 5 * np.exp(-0.5 * (bins[:, None] - bins) ** 2)
    result = hu.Unfolder(hu.Response(counts, truth=np.full(40, 20)), "ibu").unfold(counts.sum(1))
    assert np.diag(result.uncertainties["response"]).min() > 0


def test_channel_background_may_be_none():
    response = hu.Response(COUNTS, truth=TRUTH)
    unfolder = hu.Unfolder({"a": response, "b": response}, "invert", background={"a": None})
    result = unfolder.unfold({"a": DATA, "b": DATA})
    assert result.values == pytest.approx(np.linalg.solve(PROBABILITIES, DATA))


def test_background_equal_to_fakes_is_rejected():
    histograms = generate_sample().fill_histograms()
    for response in (
        hu.Response(COUNTS, fakes=FAKES),
        hu.Response(histograms["migration"], measured=histograms["measured"]),
    ):
        with pytest.raises(hu.InputError, match="counted twice"):
            hu.Unfolder(response, "ibu", background=response.simulation.fakes)


def test_weighted_background_without_squared_weights_is_rejected():
    background = hist.new.Reg(2, 0, 2).Double().fill([0, 1], weight=[2.5, 3.5])
    with pytest.raises(hu.InputError, match="squared weights"):
        hu.Unfolder(hu.Response(COUNTS), "ibu", background=background)
