"""The forms in which a systematic can give its varied inputs."""

import numpy as np
import pytest

import hepunfold as hu
from tests.problem.helpers import COUNTS, DATA, FAKES, PROBABILITIES, TRUTH


def compute_relative_error(response, observed=DATA, /, **varied_inputs):
    systematics = [hu.Systematic("varied", **varied_inputs)]
    result = hu.Unfolder(response, "invert", systematics=systematics).unfold(observed)
    return np.sqrt(np.diag(result.uncertainties["varied"])) / result.values.ravel()


@pytest.mark.parametrize(
    ("nominal", "varied"),
    [
        (hu.Response(COUNTS, truth=TRUTH), (COUNTS * 1.05).tolist()),
        (hu.Response(COUNTS, truth=TRUTH), [(COUNTS * 1.05).tolist()] * 2),
        (hu.Response(COUNTS), hu.Response(COUNTS * 1.05)),
        (
            hu.Response(COUNTS, truth=TRUTH, fakes=FAKES),
            hu.Response.from_matrix(PROBABILITIES * 1.05),
        ),
        (hu.Response.from_matrix(PROBABILITIES, truth=TRUTH), PROBABILITIES * 1.05),
        (hu.Response.from_matrix(PROBABILITIES), PROBABILITIES * 1.05),
    ],
)
def test_efficiency_variation_has_same_effect_in_any_form(nominal, varied):
    assert compute_relative_error(nominal, response=varied) == pytest.approx(1 - 1 / 1.05)


@pytest.mark.parametrize(
    "varied",
    [
        hu.Response(COUNTS * 1.05, truth=TRUTH, fakes=FAKES * 1.05),
        hu.Response(COUNTS * 1.05),
        COUNTS * 1.05,
    ],
)
def test_varied_matrix_inherits_nominal_truth_and_acceptance(varied):
    nominal = hu.Response(COUNTS, truth=TRUTH, fakes=FAKES)
    assert compute_relative_error(nominal, response=varied) == pytest.approx(1 - 1 / 1.05)


def test_varied_sample_of_other_size_cannot_inherit_nominal_truth():
    with pytest.raises(hu.InputError, match="own truth"):
        compute_relative_error(hu.Response(COUNTS, truth=TRUTH), response=COUNTS // 10)


def test_nested_list_is_one_variation_of_two_dimensional_data():
    data = np.array([[10, 20], [30, 40]])
    response = hu.Response(50 * np.eye(4).reshape(2, 2, 2, 2))
    assert compute_relative_error(response, data, data=(data * 1.1).tolist()) == pytest.approx(0.1)


@pytest.mark.parametrize("method", ["invert", "profile"])
def test_single_data_variation_is_symmetrized_beside_response_pair(method):
    response = hu.Response(COUNTS, truth=TRUTH)

    def compute_covariance(data_variation):
        varied_responses = COUNTS * 1.01, COUNTS * 0.98
        systematic = hu.Systematic("varied", response=varied_responses, data=data_variation)
        result = hu.Unfolder(response, method, systematics=[systematic]).unfold(DATA)
        return result.uncertainties["varied"]

    data_up = DATA + np.array([30, -20])
    expected = compute_covariance((data_up, 2 * DATA - data_up))
    assert compute_covariance(data_up) == pytest.approx(expected)


@pytest.mark.parametrize("form", ["transposed", "probabilities"])
def test_loaded_response_reads_varied_matrix_in_its_original_form(form, tmp_path):
    counts, data = np.array([[700.0, 200], [50, 600]]), [500, 400]
    varied_counts = counts * [[1.05, 1], [0.9, 0.97]]
    if form == "transposed":
        response, varied = hu.Response(counts.T, truth=[1000, 1000], truth_axes=0), varied_counts.T
    else:
        response, varied = hu.Response.from_matrix(counts / 1000), varied_counts / 1000
    hu.save(response, tmp_path / "response.root")
    systematics = [hu.Systematic("model", response=varied)]

    unfolder = hu.Unfolder(hu.load(tmp_path / "response.root"), "invert", systematics=systematics)

    shift = np.linalg.solve(varied_counts / 1000, data) - np.linalg.solve(counts / 1000, data)
    assert unfolder.unfold(data).uncertainties["model"] == pytest.approx(np.outer(shift, shift))


@pytest.mark.parametrize(
    ("systematics", "message"),
    [
        ([hu.Systematic("varied", scale=2.5)], "0.02 for 2%"),
        ([hu.Systematic("varied", scale={"ttbar": 0.1})], "'ttbar'"),
        ([hu.Systematic("varied", background=DATA)], "which background"),
        ([hu.Systematic("varied", response=hu.Response(np.eye(3) * 9))], "nominal"),
        ([hu.Systematic("varied", scale=0.1)] * 2, "twice"),
    ],
)
def test_invalid_systematics_are_rejected(systematics, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Unfolder(hu.Response(COUNTS, truth=TRUTH), "ibu", systematics=systematics)


@pytest.mark.parametrize("method", ["invert", "profile"])
def test_signal_and_channel_scales_multiply(method):
    responses = dict.fromkeys(["ee", "mumu"], hu.Response(COUNTS, truth=TRUTH))

    def compute_covariance(scale):
        unfolder = hu.Unfolder(responses, method, systematics=[hu.Systematic("rate", scale=scale)])
        return unfolder.unfold(dict.fromkeys(responses, DATA)).uncertainties["rate"]

    expected = compute_covariance({"ee": 0.002, "mumu": 0.005})
    assert compute_covariance({"signal": 0.002, "mumu": 0.003}) == pytest.approx(expected, rel=0.01)
