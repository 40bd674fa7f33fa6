"""The posterior with systematics, simulation statistics, backgrounds and weighted data."""

import hist
import numpy as np
import pytest
from scipy import stats

import hepunfold as hu
from hepunfold.likelihood.model_builder import build_log_posterior
from hepunfold.methods.initial_estimate import compute_initial_estimate
from tests.cases.posterior import (
    assert_moments_close,
    build_response_matrix,
    build_varied_response,
    load_case,
)

MATRIX, TRUTH = build_response_matrix(5, 0.5), np.array([9e4, 7e4, 5e4, 3e4, 2e4])
RESPONSE, DATA = hu.Response.from_matrix(MATRIX, truth=TRUTH), MATRIX @ TRUTH
INVERSE = np.linalg.inv(MATRIX)
SLOPE = np.linspace(-0.03, 0.03, 5)  # a relative shift of the measured bins


def build_histogram(values, variances):
    histogram = hist.new.Reg(len(values), 0, len(values)).Weight()
    histogram[...] = np.column_stack([values, variances])
    return histogram


def build_sloped_response(factor):
    return build_varied_response(MATRIX, factor * SLOPE)


def compute_source_errors(result, source):
    return np.sqrt(np.diag(result.uncertainties[source]))


@pytest.mark.parametrize("method", ["fbu", "profile", "invert"])
def test_uncertainty_sources_match_linear_error_propagation(method):
    top = build_histogram(np.full(5, 4000), np.full(5, 9e4))
    fake = build_histogram(DATA / 10, np.full(5, 4e4))
    data = DATA + top.values() + fake.values()
    response_pair = build_sloped_response(1), build_sloped_response(-1)
    calibration_shift = data * SLOPE**2 * 20
    systematics = [
        hu.Systematic("pair", response=response_pair, group="detector"),
        hu.Systematic("single", response=build_sloped_response(0.5), group="detector"),
        hu.Systematic("lumi", scale=0.02),
        hu.Systematic("top rate", scale={"top": 0.1}),
        hu.Systematic("fake shape", background={"fake": fake.values() * (1 + 3 * SLOPE)}),
        hu.Systematic("calibration", data=(data + calibration_shift, data - calibration_shift)),
    ]
    measured_shift_by_source = {
        "pair": DATA * SLOPE,
        "single": DATA * SLOPE / 2,
        "lumi": DATA * 0.02,
        "top rate": top.values() * 0.1,
        "fake shape": fake.values() * 3 * SLOPE,
        "calibration": calibration_shift,
    }
    backgrounds = {"top": top, "fake": fake}
    unfolder = hu.Unfolder(RESPONSE, method, background=backgrounds, systematics=systematics)

    result = unfolder.unfold(data)

    for source, measured_shift in measured_shift_by_source.items():
        errors, expected = compute_source_errors(result, source), np.abs(INVERSE @ measured_shift)
        assert errors == pytest.approx(expected, abs=0.04 * expected.max()), source
    for source, variances in {"data": data, "background": np.full(5, 13e4)}.items():
        expected = np.sqrt(INVERSE**2 @ variances)
        assert compute_source_errors(result, source) == pytest.approx(expected, rel=0.04), source
    assert sum(result.uncertainties.values()) == pytest.approx(result.cov, rel=1e-9)
    for cov in result.uncertainties.values():
        assert np.linalg.eigvalsh(cov).min() > -1e-9 * result.cov.max()
    detector_cov = result.uncertainties["pair"] + result.uncertainties["single"]
    assert result.groups["detector"] == pytest.approx(detector_cov)


def test_data_uncertainty_is_unaffected_by_much_larger_luminosity_uncertainty():
    systematics = [
        hu.Systematic("lumi", scale=0.05),
        hu.Systematic("slope", response=build_sloped_response(0.002)),
    ]
    result = hu.Unfolder(RESPONSE, "fbu", systematics=systematics).unfold(1e4 * DATA)
    expected = np.sqrt(INVERSE**2 @ DATA * 1e4)
    assert compute_source_errors(result, "data") == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("method", ["fbu", "profile"])
def test_variations_with_equal_sign_contribute_uncertainty(method):
    varied_response = hu.Response.from_matrix(1.05 * MATRIX)
    systematics = [hu.Systematic("resolution", response=(varied_response, varied_response))]
    result = hu.Unfolder(RESPONSE, method, systematics=systematics).unfold(DATA)
    theta = np.abs(np.random.default_rng(0).normal(size=100_000))
    smooth_abs = np.where(theta < 1, (15 * theta**2 - 10 * theta**4 + 3 * theta**6) / 8, theta)
    # A posterior mean has moved by the mean effect. A fit stays at theta = 0, so it needs the RMS.
    scatter = smooth_abs.std() if method == "fbu" else np.sqrt(np.mean(smooth_abs**2))
    expected = 0.05 * scatter * TRUTH
    assert compute_source_errors(result, "resolution") == pytest.approx(expected, rel=0.15)
    assert np.all(result.interval()[0] < 0.955 * TRUTH)


def test_covariance_equals_sample_covariance():
    case = load_case("systematics12")
    result = case.build_unfolder("fbu").unfold(case.measured)
    assert result.cov == pytest.approx(np.cov(result.samples.T), rel=1e-6)
    normalized = result.normalized()
    assert normalized.errors == pytest.approx(normalized.samples.std(0, ddof=1), rel=1e-5)


@pytest.mark.parametrize("prior", ["flat", "wide"])
def test_asimov_data_do_not_pull_systematics(prior):
    case = load_case("grid100")
    matrix, truth = 0.9 * case.matrix, case.reference["truth"]
    systematics = [
        hu.Systematic("lumi", scale=0.05),
        hu.Systematic("slope", response=build_varied_response(matrix, np.linspace(-0.1, 0.1, 100))),
    ]
    response = hu.Response.from_matrix(matrix, truth=truth)
    unfolder = hu.Unfolder(response, "fbu", systematics=systematics, prior=prior)
    result = unfolder.unfold(response.fold(truth))
    assert max(abs(pull) for pull, _ in result.pulls.values()) < 0.15
    assert abs(result.values.sum() - truth.sum()) < 0.15 * np.sqrt(result.cov.sum())


def test_log_prob_marginalizes_nuisance_parameters():
    systematics = [
        hu.Systematic("lumi", scale=0.03),
        hu.Systematic("slope", response=build_sloped_response(1)),
    ]
    result = hu.Unfolder(RESPONSE, "fbu", systematics=systematics).unfold(DATA)
    gaussian_entropy = np.linalg.slogdet(2 * np.pi * np.e * result.cov)[1] / 2
    entropy = -result.log_prob(result.samples[:2000]).mean()
    assert entropy == pytest.approx(gaussian_entropy, abs=0.3)


def test_channels_share_truth_and_nuisance_parameters():
    responses = {"e": hu.Response.from_matrix([[0.5]]), "mu": hu.Response.from_matrix([[0.25]])}
    data = {"e": [20_000], "mu": [10_400]}
    result = hu.Unfolder(responses, "fbu").unfold(data)
    assert_moments_close(result, 30_401 / 0.75, np.sqrt(30_401) / 0.75)

    shared_systematics = {name: [hu.Systematic("lumi", scale=0.05)] for name in responses}
    result = hu.Unfolder(responses, "fbu", systematics=shared_systematics).unfold(data)
    assert result.pulls["lumi"] == pytest.approx((0, 1), abs=0.04)
    assert compute_source_errors(result, "lumi") == pytest.approx(0.05 * result.values, rel=0.04)

    # The electron channel constrains the muon efficiency: it is 4% high, with an error of 1.26%.
    muon_systematics = [hu.Systematic("muon id", scale={"mu": 0.05})]
    result = hu.Unfolder(responses, "fbu", systematics=muon_systematics).unfold(data)
    expected_std = (1 + (0.05 / 0.0126) ** 2) ** -0.5
    expected_mean = 0.8 * (1 - expected_std**2)
    assert result.pulls["muon id"] == pytest.approx((expected_mean, expected_std), abs=0.02)


@pytest.mark.parametrize("fake_model", ["share", "bin", "subtract"])
def test_simulation_statistics_match_covariance_of_toys(fake_model):
    rng, matrix = np.random.default_rng(3), build_response_matrix(3, 0.4, 6)
    truth, fakes = np.array([9e3, 6e3, 3e3]), np.linspace(200, 1500, 6)
    response = hu.Response(matrix * truth, truth=truth, fakes=fakes)
    luminosity = 1e4

    def fold_with_toy_response():
        toy_counts, toy_fakes = rng.poisson(matrix * truth), rng.poisson(fakes)
        toy_misses = rng.poisson(truth * (1 - matrix.sum(0)))
        signal = toy_counts @ (truth / (toy_counts.sum(0) + toy_misses))
        if fake_model == "share":
            return signal * (1 + toy_fakes / toy_counts.sum(1))
        return signal + toy_fakes * (fakes.sum() / toy_fakes.sum() if fake_model == "bin" else 1)

    toy_cov = np.cov([luminosity * fold_with_toy_response() for _ in range(10_000)], rowvar=False)
    unfolder = hu.Unfolder(response, "fbu", fake_model=fake_model, prior="flat")
    counts = luminosity * (matrix @ truth + fakes)
    problem, data = unfolder.problem, unfolder.read(counts)
    posterior = build_log_posterior(problem, data, compute_initial_estimate(problem, data))
    theta = np.zeros(posterior.parameters.nuisance_count)
    jacobian = posterior.model.compute_jacobian(theta, posterior.prior.scale)
    impacts = jacobian[:, posterior.parameters.nuisance_slice]

    normalization = np.sqrt(np.outer(np.diag(toy_cov), np.diag(toy_cov)))
    assert impacts @ impacts.T / normalization == pytest.approx(toy_cov / normalization, abs=0.05)
    assert unfolder.unfold(counts).mode == pytest.approx(luminosity * truth, rel=0.01)


def test_diagonal_fully_efficient_response_has_no_statistical_error():
    simulated, data = np.array([500, 800, 2000]), np.array([5000, 8000, 2000])
    response = hu.Response(np.diag(simulated))
    assert not hu.Unfolder(response, "fbu").unfold(data).uncertainties["response"].any()
    result = hu.Unfolder(response, "fbu", response_errors="cells").unfold(data)
    relative_errors = compute_source_errors(result, "response") / data
    assert relative_errors == pytest.approx(simulated**-0.5, rel=0.04)


def test_bin_with_one_simulated_event_has_wide_reproducible_posterior():
    response = hu.Response(np.diag([1, 400]), truth=[10, 4000])
    results = [hu.Unfolder(response, "fbu", seed=seed).unfold([20, 8000]) for seed in range(3)]
    for result in results:
        assert np.median(result.samples[:, 0]) == pytest.approx(200, rel=0.1)
        assert 200 < result.errors[0] < 2000
        assert_moments_close(result, results[0].values, results[0].errors)


@pytest.mark.parametrize("weight", [1e-38, 1e12])
@pytest.mark.parametrize("prior", ["wide", "flat", "smooth"])
def test_result_scales_with_event_weight(weight, prior):
    response = hu.Response(np.rint(MATRIX * TRUTH / 1000), truth=TRUTH / 1000)
    counts, background = np.array([70, 0, 44, 20, 9]), np.full(5, 2.0)

    def unfold_with_weight(factor):
        options = {"background": build_histogram(background, background / 5) * factor}
        unfolder = hu.Unfolder(response * factor, "fbu", samples=2000, prior=prior, **options)
        return unfolder.unfold(build_histogram(counts, counts) * factor)

    expected, result = unfold_with_weight(1), unfold_with_weight(weight)
    assert np.abs((result.values / weight - expected.values) / expected.errors).max() < 0.1
    assert result.errors / weight == pytest.approx(expected.errors, rel=0.1)
    assert result.mode / weight == pytest.approx(expected.mode, abs=0.01)


def test_weighted_data_give_scaled_poisson_errors():
    result = hu.Unfolder(RESPONSE, "fbu", prior="flat").unfold(build_histogram(DATA, 7 * DATA))
    assert_moments_close(result, TRUTH, np.sqrt(INVERSE**2 @ DATA * 7))


def test_data_covariance_is_propagated():
    cov = np.diag(DATA) + 1e-4 * np.outer(DATA, DATA)
    result = hu.Unfolder(RESPONSE, "fbu", prior="flat").unfold(DATA, cov=cov)
    assert_moments_close(result, TRUTH, np.sqrt(np.diag(INVERSE @ cov @ INVERSE.T)))


def test_singular_data_covariance_raises_input_error():
    with pytest.raises(hu.InputError, match="singular"):
        hu.Unfolder(RESPONSE, "fbu", prior="flat").unfold(DATA, cov=np.outer(DATA, DATA))


def test_negative_data_bin_gives_truncated_normal_posterior():
    unfolder = hu.Unfolder(hu.Response.from_matrix(np.eye(2)), "fbu")
    result = unfolder.unfold(build_histogram([100, -3], [100, 16]))
    expected = stats.truncnorm([-10, 0.75], np.inf, [100, -3], [10, 4])
    assert_moments_close(result, expected.mean(), expected.std())


@pytest.mark.parametrize("background_uncertainty", ["rate", "statistics"])
def test_wide_prior_does_not_pull_background(background_uncertainty):
    matrix, truth = build_response_matrix(40, 0.5), np.linspace(5000, 1000, 40)
    signal = matrix @ truth
    if background_uncertainty == "rate":
        rate = hu.Systematic("rate", scale={"background": 0.05})
        options = {"background": signal, "systematics": [rate]}
    else:
        options = {"background": build_histogram(signal, 50 * signal)}
    response = hu.Response.from_matrix(matrix, truth=truth)
    result = hu.Unfolder(response, "fbu", **options).unfold(2 * signal)
    assert abs(result.values.sum() - truth.sum()) < 0.15 * np.sqrt(result.cov.sum())


@pytest.mark.parametrize("simulated_count", [0, 0.1, 1])
def test_wide_prior_is_rescaled_where_simulation_is_far_below_data(simulated_count):
    response = hu.Response.from_matrix(MATRIX, truth=[*TRUTH[:-1], simulated_count])
    result = hu.Unfolder(response, "fbu").unfold(DATA)
    assert_moments_close(result, TRUTH, np.sqrt(INVERSE**2 @ DATA))
