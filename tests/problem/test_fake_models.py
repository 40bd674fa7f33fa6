"""The predictions of the fake models, and their derivatives against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.problem.fake_models import FAKE_MODELS
from tests.problem.helpers import COUNTS, FAKES, TRUTH

NET_DATA = np.array([900.0, 1100, 350, 500])
STEP = 1e-3


@pytest.fixture(params=FAKE_MODELS)
def problem(request):
    responses = {
        "a": hu.Response(COUNTS, truth=TRUTH, fakes=FAKES),
        "b": hu.Response(COUNTS // 3, truth=TRUTH, fakes=[20, 70]),
    }
    return hu.Unfolder(responses, "invert", fake_model=request.param).problem


def compute_jacobian(function, size):
    """Return the central differences of `function` at an offset of zero."""
    columns = [
        (function(offset) - function(-offset)) / (2 * STEP) for offset in STEP * np.eye(size)
    ]
    return np.column_stack(columns)


def offset_last_channel(problem, matched_offset=0.0, fake_offset=0.0):
    """Return the fake model with more matched entries or fakes in each bin of the last channel."""
    first, last = problem.simulations
    last = last.replace_components(
        counts=last.counts + matched_offset * np.eye(2), fakes=last.fakes + fake_offset
    )
    return problem.replace_simulations([first, last]).fake_model


def test_simulated_truth_folds_to_simulated_measured(problem):
    truth, measured = 3 * problem.simulated_truth, 3 * problem.simulated_measured
    assert_allclose(problem.compute_expected_signal(truth), measured)
    assert_allclose(problem.fold(truth, measured), measured)
    fakes = np.concatenate([simulation.fakes for simulation in problem.simulations])
    assert_allclose(problem.fold_matched(truth), measured - 3 * fakes)


def test_corrected_data_equal_folded_signal_plus_fitted_fakes(problem):
    fake_model, truth = problem.fake_model, np.array([2000.0, 700])
    net_data = problem.compute_expected_signal(truth)
    expected = problem.fold_matched(truth)
    if fake_model.fitted_fakes.size:
        templates = fake_model.fitted_fakes / fake_model.fitted_fakes.sum(0)
        expected = expected + templates @ fake_model.compute_fitted_yields(net_data)
    assert_allclose(fake_model.correct_data(net_data), expected)


def test_data_jacobian_matches_finite_differences(problem):
    fake_model = problem.fake_model
    expected = compute_jacobian(lambda offset: fake_model.correct_data(NET_DATA + offset), 4)
    assert_allclose(fake_model.chain_data_jacobian(np.eye(4)), expected, atol=1e-8)


def test_simulation_jacobians_match_finite_differences(problem):
    expected_wrt_matched = compute_jacobian(
        lambda offset: offset_last_channel(problem, matched_offset=offset).correct_data(NET_DATA), 2
    )
    expected_wrt_fakes = compute_jacobian(
        lambda offset: offset_last_channel(problem, fake_offset=offset).correct_data(NET_DATA), 2
    )
    channel = problem.channels[-1]

    jacobians = problem.fake_model.chain_simulation_jacobians(np.eye(4), NET_DATA, channel)

    assert_allclose([expected_wrt_matched, expected_wrt_fakes], jacobians or 0, atol=1e-8)


def test_log_acceptance_derivatives_match_finite_differences(problem):
    channel = problem.channels[-1]

    def compute_log_acceptance(**offsets):
        return np.log(offset_last_channel(problem, **offsets).acceptance[channel.bin_slice])

    expected_wrt_matched = compute_jacobian(
        lambda offset: compute_log_acceptance(matched_offset=offset), 2
    )
    expected_wrt_fakes = compute_jacobian(
        lambda offset: compute_log_acceptance(fake_offset=offset), 2
    )

    wrt_matched, wrt_fakes = problem.fake_model.differentiate_log_acceptance(channel)

    assert_allclose(np.diag(wrt_matched), expected_wrt_matched, atol=1e-10)
    assert_allclose(np.diag(wrt_fakes), expected_wrt_fakes, atol=1e-10)


def test_fake_weights_preserve_acceptance_under_reweighting(problem):
    truth_weights, fake_model = np.array([0.5, 2]), problem.fake_model
    simulations = [
        channel.simulation.reweight(
            truth_weights, fake_model.compute_fake_weights(channel, truth_weights)
        )
        for channel in problem.channels
    ]
    reweighted_model = problem.replace_simulations(simulations).fake_model
    assert_allclose(reweighted_model.acceptance, fake_model.acceptance)
    assert_allclose(reweighted_model.fitted_fakes, fake_model.fitted_fakes)
