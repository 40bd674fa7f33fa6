import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.linalg import to_dense
from hepunfold.problem.builder import build_problem
from hepunfold.problem.dataset_reader import read_dataset
from hepunfold.problem.noise_fraction import estimate_response_noise, fold_simulations
from hepunfold.problem.template_fit import build_profiled_system
from tests.cases.large import BandedProblem, build_channel_inputs
from tests.cases.storage import compute_with_both_storages, force_sparse_storage


def build_varied_problem(seed):
    """Return a problem with reflected, independent and partly empty variations."""
    case = BandedProblem(30, 12, 3, fake_fraction=0.1, has_noise=seed % 2, seed=seed)
    background = np.linspace(50, 10, 30)
    _, varied = case.build_variation(1)
    is_kept = np.arange(12) != 4
    partial = hu.Response(varied * is_kept, truth=1.01 * case.truth_counts * is_kept)
    systematics = [
        *case.generate_systematics(),
        hu.Systematic("reflected", response=varied, background=(1.1 * background, background)),
        hu.Systematic("partial", response=partial),
    ]
    problem = build_problem(case.build_response(), {"other": background}, systematics)
    return case, problem


@pytest.mark.parametrize("seed", range(4))
def test_sparse_variations_equal_dense_variations(seed):
    def evaluate_variations():
        case, problem = build_varied_problem(seed)
        reweighted = problem.simulations[0].reweight(np.linspace(1, 2, 12))
        outputs = [to_dense(problem.matrix_variances)]
        for item in problem, problem.replace_simulations([reweighted]):
            for variation in (side for entry in item.systematics for side in entry.variations):
                pair = item.simulations[0], variation.simulations[0]
                outputs += [item.apply_variation(variation).fold(case.truth)]
                outputs += [
                    estimate_response_noise(*pair, (30,)),
                    fold_simulations(*pair, case.truth),
                ]
        return outputs

    for dense, stored in zip(*compute_with_both_storages(evaluate_variations), strict=True):
        assert_allclose(stored, dense, rtol=1e-8, atol=1e-14)


def test_noise_does_not_depend_on_which_simulation_is_sparse():
    with force_sparse_storage():
        _, problem = build_varied_problem(seed=1)
    nominal, varied = problem.simulations[0], problem.systematics[0].variations[0].simulations[0]
    varied = varied + nominal * 3  # correlated, so that the fraction is below 1
    expected = estimate_response_noise(nominal.to_dense(), varied.to_dense(), (30,))
    assert expected < 1
    for pair in (nominal, varied.to_dense()), (nominal.to_dense(), varied), (nominal, varied):
        assert estimate_response_noise(*pair, (30,)) == pytest.approx(expected)


@pytest.mark.parametrize("relative_truth_error", [1.0, np.inf])
def test_sparse_template_fit_equals_dense_fit(relative_truth_error):
    def fit_template():
        case, problem = build_varied_problem(seed=0)
        template = np.array([100 * np.cos(np.arange(30.0)) ** 2])
        system = build_profiled_system(
            problem,
            read_dataset(case.draw_data(), None, problem),
            case.truth,
            template,
            free_templates=np.array([np.ones(30), np.zeros(30)]),
            relative_truth_error=relative_truth_error,
        )
        return system.templates, system.residuals, system.data_weights, system.ndf

    for dense, stored in zip(*compute_with_both_storages(fit_template), strict=True):
        assert_allclose(stored, dense, rtol=1e-6, atol=1e-8)


def test_unequal_luminosity_of_large_channels_is_detected():
    responses, systematics, data = build_channel_inputs(BandedProblem(600, 200, 3), 2)
    data["channel_1"] = data["channel_1"] // 2
    with pytest.raises(hu.InputError, match=r"'channel_1' is 0\.(49|5)"):
        hu.Unfolder(responses, "ibu", systematics=systematics).unfold(data)
