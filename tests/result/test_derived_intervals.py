"""Profile-likelihood intervals of sums and fractions of bins, against exact results and toys."""

import csv
import pickle

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq, minimize
from scipy.special import xlogy
from scipy.stats import chi2

import hepunfold as hu
from hepunfold.likelihood import profile
from hepunfold.statistics import ONE_SIGMA
from tests.cases.coverage import build_migration_matrix
from tests.cases.profile import build_unfolder, draw_counts

EFFICIENCY = 0.5
COUNTS = np.array([[3.0, 1, 0], [0, 0, 0], [7, 0, 12]])
X_EDGES, Y_EDGES = [0, 1, 3, 7], [0, 2, 3, 8]


@pytest.fixture(params=["minuit", "newton"])
def backend(request):
    return request.param


def unfold_grid(counts=COUNTS, **options):
    """Unfold independent Poisson counts on two axes of unequal bins."""
    axes = [hist.axis.Variable(edges, flow=False) for edges in (X_EDGES, Y_EDGES) * 2]
    matrix = hist.Hist(*axes, data=EFFICIENCY * np.eye(counts.size).reshape(counts.shape * 2))
    unfolder = hu.Unfolder(
        hu.Response.from_matrix(matrix), "profile", shape_correction=False, **options
    )
    return unfolder.unfold(counts)


def find_limits(compute_deviance, best_value, bounds, level):
    def compute_excess(value):
        return compute_deviance(value) - compute_deviance(best_value) - chi2.ppf(level, 1)

    return [
        brentq(compute_excess, bound, best_value) if compute_excess(bound) > 0 else round(bound)
        for bound in bounds
    ]


def compute_poisson_limits(counts, level):
    def find_mean_limits(count):
        return find_limits(lambda mean: 2 * (mean - xlogy(count, mean)), count, (1e-12, 1e3), level)

    return np.transpose([find_mean_limits(count) for count in counts])


def compute_binomial_limits(counts, level):
    def find_fraction_limits(count, total):
        def compute_deviance(fraction):
            return -2 * (xlogy(count, fraction) + xlogy(total - count, 1 - fraction))

        return find_limits(compute_deviance, count / total, (1e-12, 1 - 1e-12), level)

    return np.transpose([find_fraction_limits(count, counts.sum()) for count in counts])


@pytest.mark.parametrize("level", [ONE_SIGMA, 0.95])
def test_sum_has_the_poisson_interval(backend, level):
    projected = unfold_grid(interval_backend=backend).project(0)

    assert projected.diagnostics["interval_backend"] == backend
    expected_limits = compute_poisson_limits(COUNTS.sum(1), level) / EFFICIENCY
    assert_allclose(projected.interval(level), expected_limits, rtol=2e-3)


@pytest.mark.parametrize("counts", [[3, 1, 0, 9], [0, 5], [2e6, 1e6]])
def test_fraction_has_the_binomial_interval(backend, counts):
    counts = np.array(counts, dtype=float)
    result = build_unfolder(EFFICIENCY * np.eye(counts.size), interval_backend=backend).unfold(
        counts
    )

    fractions = counts / counts.sum()
    expected_limits = compute_binomial_limits(counts, ONE_SIGMA)
    assert_allclose(
        result.normalized().interval() - fractions, expected_limits - fractions, rtol=2e-3
    )


def test_chains_commute(backend):
    result = unfold_grid(interval_backend=backend)
    expected_limits = compute_binomial_limits(COUNTS.sum(0), ONE_SIGMA) / np.diff(Y_EDGES)

    for derived in (
        result.project(1).normalized().density(),
        result.cross_section(20, 0.1).density().normalized().project(1),
    ):
        assert_allclose(derived.interval(), expected_limits, rtol=2e-3)


def test_normalization_of_each_slice():
    counts = COUNTS + np.eye(3)
    normalized = unfold_grid(counts, interval_backend="newton").normalized(per=0)

    expected_limits = np.stack([compute_binomial_limits(row, ONE_SIGMA) for row in counts], 1)
    assert_allclose(normalized.interval(), expected_limits, rtol=2e-3)
    assert_allclose(normalized.project(0).interval(), 1)


def test_sum_of_a_slice():
    last_slice = list(unfold_grid(interval_backend="newton").slices().values())[-1]

    expected_limits = compute_poisson_limits([COUNTS[-1].sum()], ONE_SIGMA) / EFFICIENCY
    assert_allclose(last_slice.rebin(3).interval(), expected_limits, rtol=1e-3)


@pytest.mark.parametrize("constrain", [True, False])
def test_normalization_uncertainties_widen_sums_and_cancel_in_fractions(constrain):
    systematics = [hu.Systematic("efficiency", scale=0.2, constrain=constrain)]
    plain = unfold_grid(1000 * COUNTS + 500, interval_backend="newton")
    result = unfold_grid(1000 * COUNTS + 500, systematics=systematics, interval_backend="newton")

    summed = result.cross_section(10, 0.05).project(0)

    assert_allclose(summed.interval(), result.project(0).cross_section(10, 0.05).interval())
    assert_allclose(np.diff(summed.interval(), axis=0)[0] / 2, summed.errors, rtol=0.05)
    assert_allclose(
        summed.normalized().interval(), plain.project(0).normalized().interval(), rtol=1e-4
    )


def test_regularization_bias_widens_a_sum():
    matrix = build_migration_matrix(0.6)
    data = draw_counts(matrix @ (1e4 + 2e4 * (np.arange(10) == 4)))
    summed = build_unfolder(matrix, tau=1e-4, interval_backend="newton").unfold(data).rebin(2)

    assert np.diag(summed.uncertainties["regularization"]).max() > np.diag(summed.cov).max() / 2
    assert_allclose(np.diff(summed.interval(), axis=0)[0] / 2, summed.errors, rtol=0.01)


def test_fraction_with_migration_and_bounds_matches_a_constrained_fit(backend):
    matrix, truth = build_migration_matrix(0.6), 30 * np.exp(-np.arange(10) / 2.5)
    data = draw_counts(matrix @ truth, seed=3)
    result = build_unfolder(matrix, interval_backend=backend).unfold(data)
    is_tail = np.arange(10) >= 5

    def compute_cost(spectrum):
        return 2 * (matrix @ spectrum - xlogy(data, matrix @ spectrum + 1e-12)).sum()

    assert result.diagnostics["at_bound"]
    for fraction in np.array(result.rebin(5).normalized().interval())[:, 1]:
        constraint = {"type": "eq", "fun": (is_tail - fraction).dot}
        fit = minimize(
            compute_cost, truth, bounds=[(0, None)] * 10, constraints=constraint, tol=1e-10
        )
        assert fit.fun - compute_cost(result.values) == pytest.approx(1, abs=5e-3)


@pytest.mark.slow
def test_intervals_of_sums_and_fractions_cover():
    matrix, truth = build_migration_matrix(0.5), 60 * np.exp(-np.arange(10) / 4)
    unfolder = build_unfolder(matrix, interval_backend="newton")
    sums, is_covered = truth.reshape(2, 5).sum(1), []
    for data in draw_counts(np.tile(matrix @ truth, (150, 1))):
        summed = unfolder.unfold(data).rebin(5)
        for derived, values in (summed, sums), (summed.normalized(), sums / sums.sum()):
            lower, upper = derived.interval()
            is_covered.append((lower <= values) & (values <= upper))

    assert np.mean(is_covered) == pytest.approx(ONE_SIGMA, abs=0.07)  # three standard errors


def test_derived_result_survives_saving_and_pickling(tmp_path):
    derived = unfold_grid(COUNTS + 100).project(0).normalized()
    unpickled = pickle.loads(pickle.dumps(derived))
    hu.save(derived, tmp_path / "derived.root")
    loaded = hu.load(tmp_path / "derived.root")

    assert_array_equal(unpickled.interval(), derived.interval())
    assert_array_equal(loaded.interval(), derived.interval())
    assert loaded.density().diagnostics["interval_backend"] == "minuit"
    assert "interval_backend" not in loaded.rebin(3).diagnostics  # a file has no likelihood


def test_large_fit_saves_intervals_only_on_request(monkeypatch, tmp_path):
    monkeypatch.setattr(profile, "MAX_BINS_WITH_DEFAULT_INTERVALS", 2)
    result, path = unfold_grid().cross_section(10), tmp_path / "result.root"

    def list_csv_columns(written_result):
        hu.write_csv(written_result, tmp_path / "result.csv")
        return next(csv.reader((tmp_path / "result.csv").read_text().splitlines()))

    hu.save(result, path)
    assert "lower" not in list_csv_columns(result) + list_csv_columns(hu.load(path))
    with pytest.raises(hu.HepunfoldError, match="only if they were requested"):
        hu.load(path).density().interval()

    limits = result.interval()
    hu.save(result, path)
    assert_array_equal(hu.load(path).interval(), limits)
    assert "lower" in list_csv_columns(result)
    assert "lower" not in list_csv_columns(result.project(0))
