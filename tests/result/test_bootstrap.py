"""The inversion of a covariance from few replicas, on normal toys with a known covariance."""

import numpy as np
import pytest
from scipy import stats

import hepunfold as hu
from hepunfold.binning import Binning
from hepunfold.result import Estimate

TRUE_CONTENT = 1000.0


def draw_result(rng, variances, replicas):
    """Return a result whose sources have the `variances[source]` of independent bins."""
    covariances = {}
    for source, count in replicas.items():
        shifts = rng.normal(0, np.sqrt(variances[source]), (count, len(variances[source])))
        covariances[source] = shifts.T @ shifts / count
    values = rng.normal(TRUE_CONTENT, np.sqrt(sum(variances.values())))
    estimate = Estimate(values, covariances, diagnostics={"replicas": replicas})
    return hu.Result(Binning.of(np.arange(len(values) + 1.0)), estimate, "omnifold")


def draw_uniform_result(rng, bin_count, replicas):
    return draw_result(rng, dict.fromkeys(replicas, np.ones(bin_count)), replicas)


@pytest.mark.parametrize(
    ("data_variances", "replicas"),
    [
        (np.ones(8), {"data": 11, "response": 12}),
        (np.full(8, 1e-3), {"data": 11, "response": 12}),
        (10 * 0.3 ** np.arange(5), {"data": 15, "response": 8}),
    ],
    ids=["equal", "response_dominates", "smooth_data"],
)
def test_chi2_p_values_are_uniform(rng, data_variances, replicas):
    variances = {"data": data_variances, "response": np.ones_like(data_variances)}
    prediction = np.full(len(data_variances), TRUE_CONTENT)
    p_values = [draw_result(rng, variances, replicas).chi2(prediction).p_value for _ in range(300)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.001


def test_chi2_of_one_source_is_hotelling_t_squared(rng):
    result = draw_uniform_result(rng, 4, {"data": 20})
    residual = result.values - TRUE_CONTENT
    t_squared = residual @ np.linalg.solve(result.cov, residual)
    chi2 = result.chi2(np.full(4, TRUE_CONTENT))
    assert chi2.ndf == 4
    assert chi2.p_value == pytest.approx(stats.f.sf(t_squared * 17 / 80, 4, 17))


def test_global_correlation_of_independent_bins_is_small(rng):
    results = [draw_uniform_result(rng, 8, {"data": 11, "response": 12}) for _ in range(50)]
    # The square of the uncorrected value is 7 / 23 on average.
    assert np.mean([result.global_correlation() ** 2 for result in results]) < 0.12


@pytest.mark.parametrize(
    "transform",
    [
        lambda result: result,
        lambda result: result.rebin(2),
        lambda result: result.normalized(),
        lambda result: result.density().cross_section(10.0, 0.02),
        lambda result: hu.Result.from_record(result.to_record()),
    ],
    ids=["unchanged", "rebin", "normalized", "cross_section", "record"],
)
def test_inversion_refuses_too_many_bins(rng, transform):
    result = transform(draw_uniform_result(rng, 30, {"data": 11, "response": 12}))
    with pytest.raises(hu.InputError, match=r"at most 8\. .*bootstraps=\d+"):
        result.chi2(result.values)
    with pytest.raises(hu.InputError, match="bootstraps"):
        result.global_correlation()


def test_chi2_accepts_merged_and_normalized_bins(rng):
    result = draw_uniform_result(rng, 27, {"data": 11, "response": 12}).rebin(3).normalized()
    assert result.chi2(np.full(9, 1 / 9)).ndf == 8


def test_chi2_refuses_few_replicas_of_response(rng):
    result = draw_uniform_result(rng, 4, {"data": 97, "response": 2})
    with pytest.raises(hu.InputError, match="bootstraps=18"):
        result.chi2(result.values)
