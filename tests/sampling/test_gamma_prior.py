"""The default prior: its bias on toys, and its samplers against closed forms and Gibbs sampling."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr

import hepunfold as hu
from tests.cases.posterior import PosteriorCase, assert_moments_close, load_case
from tests.cases.toy_problems import (
    assert_not_inflated,
    build_matrix,
    build_unfolder,
    compute_unbiased_covariance,
    stack_bins,
    stack_sums,
)

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")

INDEX = np.arange(30)
MATRIX = build_matrix(30, 30, 0.4)
FALLING_SPECTRUM = 500 * np.exp(-INDEX / 2.5)
BACKGROUND = np.full(30, 400.5)  # its noise is 30 events in a truth bin


@pytest.mark.slow
def test_low_efficiency_interval(rng):
    """The 95% interval covers a bin with 2% efficiency and 0.1 expected entries."""
    index, matrix = np.arange(10), build_matrix(10, 10, 0.3, efficiency=0.02)
    truth = 20_000 * np.exp(-index / 1.1)
    response = hu.Response.from_matrix(matrix, truth=truth * np.exp(-index / 5))
    results = map(build_unfolder(response, "fbu").unfold, rng.poisson(matrix @ truth, (100, 10)))
    lower, upper = np.stack([result.interval(0.95) for result in results], axis=1)[..., -1]
    coverage = np.mean((lower <= truth[-1]) & (truth[-1] <= upper))
    # Poisson discreteness: an interval that covers only for 0 entries has a coverage of 0.9.
    assert coverage >= 0.78, f"coverage {coverage:.2f}"
    # The central 95% Poisson interval for 0 observed entries ends at 3.69.
    assert_not_inflated(upper, 3.69 / matrix[:, -1].sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bin_count", "peak", "level"),
    [(40, 1000, 0.0), (30, 2000, 400.5)],
    ids=["sparse", "background"],
)
def test_posterior_tail_sum(rng, bin_count, peak, level):
    """The sum of the tail bins has a bias below its error when the truth equals the simulation."""
    truth, tail = peak * np.exp(-np.arange(bin_count) / 3), slice(bin_count // 2, None)
    matrix = build_matrix(bin_count, bin_count, 0.4)
    response = hu.Response.from_matrix(matrix, truth=truth)
    unfolder = build_unfolder(
        response, "fbu", background=np.full(bin_count, level) if level else None
    )
    datasets = rng.poisson(matrix @ truth + level, (50, bin_count))
    sums, errors = stack_sums(map(unfolder.unfold, datasets), tail)
    assert abs(sums.mean() - truth[tail].sum()) <= errors.mean(), (
        f"mean tail sum {sums.mean():.1f} +- {errors.mean():.1f}, truth {truth[tail].sum():.1f}"
    )
    covariance = compute_unbiased_covariance(matrix, truth, level)
    assert_not_inflated(errors, covariance[tail, tail].sum() ** 0.5)


@pytest.mark.slow
def test_line_spectrum(rng):
    """The errors cover the intensities of two lines in an otherwise empty spectrum."""
    index, lines, truth = np.arange(60), [15, 40], np.zeros(60)
    truth[lines] = 10_000
    peak = np.diff(ndtr((np.arange(61)[:, None] - 0.5 - index) / 1.2), axis=0)
    matrix = 0.6 * peak + 0.4 * (index[:, None] <= index) / (index + 1)
    unfolder = build_unfolder(hu.Response.from_matrix(matrix), "fbu")
    values, errors = stack_bins(map(unfolder.unfold, rng.poisson(matrix @ truth, (10, 60))))
    mean_pulls = np.mean((values - truth)[:, lines] / errors[:, lines], axis=0)
    assert np.abs(mean_pulls).max() <= 1.5, f"mean pulls {mean_pulls.round(1)}"
    inverse = np.linalg.inv(matrix)
    assert_not_inflated(errors[:, lines], np.sqrt(inverse**2 @ matrix @ truth)[lines])


@pytest.mark.slow
def test_unmodeled_threshold(rng):
    """Data with an unmodeled threshold give a finite result whose p-value shows the mismatch."""
    pulse_height = (np.arange(512)[:, None] + 0.5) / 512
    light_output = (np.arange(1, 129) / 128) ** 1.5
    matrix = ndtr((0.9 * light_output - pulse_height) / (0.04 * np.sqrt(light_output) + 0.002))
    matrix *= 1 + 20 * np.exp(-pulse_height / 0.02)
    matrix *= 0.3 / matrix.sum(axis=0)
    truth = np.exp(-(((np.arange(128) / 128 - 0.3) / 0.15) ** 2))
    truth *= 4e7 / truth.sum()
    data = rng.poisson(ndtr((np.arange(512) / 512 - 0.018) / 0.002) * (matrix @ truth))
    result = build_unfolder(hu.Response.from_matrix(matrix, truth=truth), "fbu").unfold(data)
    assert np.isfinite(result.values).all(), f"values {result.values}"
    assert result.diagnostics["p_value"] < 0.001, f"p_value {result.diagnostics['p_value']:.2g}"


def compute_mean_pull(results, truth, bins):
    """Return the bias of the sum over `bins`, in units of its mean error."""
    sums, errors = stack_sums(results, bins)
    return (sums.mean() - truth[bins].sum()) / errors.mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulated", "truth", "background"),
    [
        pytest.param(None, FALLING_SPECTRUM, None, id="no simulation"),
        pytest.param(None, 4 * FALLING_SPECTRUM, BACKGROUND, id="background, no simulation"),
        pytest.param(FALLING_SPECTRUM, 500 * np.exp(-INDEX / 3), None, id="harder tail"),
        pytest.param(np.ones(30), 0.4 + 0.01 * INDEX, None, id="half an event in each bin"),
        pytest.param(np.ones(30), 70 + 15 * np.sin(INDEX / 2), BACKGROUND, id="two sigma"),
    ],
)
def test_sum_of_weak_bins_is_unbiased_if_truth_differs(rng, simulated, truth, background):
    response = hu.Response.from_matrix(MATRIX, truth=simulated)
    unfolder = build_unfolder(response, "fbu", background=background)
    datasets = rng.poisson(MATRIX @ truth + (0 if background is None else background), (16, 30))
    assert abs(compute_mean_pull(map(unfolder.unfold, datasets), truth, slice(12, None))) < 1


@pytest.mark.parametrize(
    ("bins", "signal", "background"),
    [
        (slice(24, 25), 10, 0),
        (slice(20, 28), 2.5, 0),
        (slice(24, 25), 180, 400.5),
        (slice(18, 28), 50, 400.5),
    ],
)
def test_signal_is_found_where_simulation_is_nearly_empty(bins, signal, background):
    truth = FALLING_SPECTRUM.copy()
    truth[bins] += signal
    response = hu.Response.from_matrix(MATRIX, truth=FALLING_SPECTRUM)
    unfolder = build_unfolder(
        response, "fbu", background=np.full(30, background) if background else None
    )
    result = unfolder.unfold(np.round(MATRIX @ truth + background))
    assert abs(compute_mean_pull([result], truth, bins)) < 1


def test_background_above_its_nominal_rate_is_not_taken_for_signal():
    truth, systematics = 4 * FALLING_SPECTRUM, [hu.Systematic("rate", scale={"top": 0.1})]
    response = hu.Response.from_matrix(MATRIX, truth=truth)
    unfolder = build_unfolder(
        response, "fbu", background={"top": BACKGROUND}, systematics=systematics
    )
    result = unfolder.unfold(np.round(MATRIX @ truth + 1.1 * BACKGROUND))
    assert result.pulls["rate"][0] == pytest.approx(1, abs=result.pulls["rate"][1])
    assert abs(compute_mean_pull([result], truth, slice(15, None))) < 1


@pytest.mark.slow
def test_corner_of_two_dimensional_spectrum_is_unbiased_without_smc(rng):
    matrix = np.kron(*[build_matrix(10, 10, 0.45, efficiency=0.9)] * 2)
    truth = 1000 * np.exp(-np.add.outer(INDEX[:10], INDEX[:10]).ravel() / 1.3)
    response = hu.Response.from_matrix(matrix.reshape(10, 10, 10, 10), truth=truth.reshape(10, 10))
    unfolder, corner = build_unfolder(response, "fbu"), truth < 1
    results = [unfolder.unfold(rng.poisson(matrix @ truth).reshape(10, 10)) for _ in range(6)]
    sums = np.array([result.samples.reshape(-1, 100) @ corner for result in results])
    assert abs(sums.mean() - truth @ corner) < sums.std(1).mean()
    assert sum(result.diagnostics["mended"] for result in results) <= 1


def test_well_measured_bins_keep_wide_prior():
    case = load_case("two_bin")
    default, wide = (case.build_unfolder("fbu", prior=prior) for prior in (None, "wide"))
    result = default.unfold(case.measured)
    assert result.diagnostics["prior"] == "gamma"
    assert np.array_equal(result.samples, wide.unfold(case.measured).samples)


def test_diagonal_response_gives_conjugate_posterior():
    counts, efficiency = np.array([5000, 40, 3, 0, 1, 0]), np.array([0.7, 1, 0.2, 0.9, 0.5, 0.5])
    case = PosteriorCase(np.diag(efficiency), np.array([7000, 40, 8, 1, 0.5, 0.1]), counts)
    shapes, scales = case.compute_gamma_prior()
    rates = efficiency + 1 / scales
    expected = stats.gamma(shapes + counts, scale=1 / rates)

    result = case.build_unfolder("fbu", samples=40_000).unfold(counts)

    assert shapes.min() < 0.2
    assert_moments_close(result, expected.mean(), expected.std(), mean_sigmas=0.03, std_rtol=0.05)
    assert expected.cdf(result.interval(0.9)) == pytest.approx(
        np.outer([0.05, 0.95], np.ones(6)), abs=0.006
    )
    spectra = result.samples[:5]
    assert result.log_prob(spectra) == pytest.approx(expected.logpdf(spectra).sum(1), abs=0.02)
    assert result.mode == pytest.approx(counts / rates, abs=1e-3)
    assert np.isfinite(result.log_prob(result.mode))


def sample_by_gibbs(case, rng, chain_count=1000, step_count=160):
    """Alternately assign the events to truth bins, and draw the bins given those counts."""
    shapes, scales = case.compute_gamma_prior()
    rates, is_filled = case.matrix.sum(0) + 1 / scales, case.measured > 0
    truth, states = np.ones((chain_count, shapes.size)), []
    for _ in range(step_count):
        weights = case.matrix[is_filled] * truth[:, None]
        counts = rng.multinomial(case.measured[is_filled], weights / weights.sum(2, keepdims=True))
        truth = rng.gamma(shapes + counts.sum(1), 1 / rates)
        states.append(truth)
    return np.concatenate(states[step_count // 4 :])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fbu", "npu"])
def test_sparse_counts_match_gibbs_sampler(rng, method):
    counts = np.array([6, 4, 0, 2, 1, 0, 0, 1, 0, 0])
    case = PosteriorCase(build_matrix(10, 10, 0.5), 8 * np.exp(-INDEX[:10] / 1.8), counts)
    expected = sample_by_gibbs(case, rng)
    unfolder = case.build_unfolder(method, samples=40_000)
    assert_moments_close(unfolder.unfold(counts), expected.mean(0), expected.std(0))
    batch = unfolder.unfold_many([counts, counts + 100 * (INDEX[:10] == 0)])
    assert np.abs((batch.values[0] - expected.mean(0)) / expected.std(0)).max() < 0.1


@pytest.mark.parametrize(("lower", "upper"), [(0, 1.5), (0, 8), (0.5, np.inf), (20, 21)])
def test_bounds_hold_in_weak_bins(lower, upper):
    response = hu.Response.from_matrix(build_matrix(6, 6, 0.5), truth=2 * np.exp(-INDEX[:6]))
    result = build_unfolder(response, "fbu", bounds=(lower, upper)).unfold([2, 0, 1, 0, 0, 0])
    assert lower <= result.samples.min() < result.samples.max() < upper
    assert not result.diagnostics["mended"]
