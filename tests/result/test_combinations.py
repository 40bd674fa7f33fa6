"""Operators, `derive_result` and `join_results`, against formulas and toys."""

import pickle

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag
from scipy.sparse import diags_array
from scipy.stats import beta

import hepunfold as hu
from hepunfold.covariance import FactoredCovariance
from hepunfold.result import Estimate
from tests.cases.derived import Measurement, build_probabilities, compute_ratio_pulls

AXES = [hist.axis.Variable([0, 1, 3], name="pt"), hist.axis.Variable([0, 2, 5], name="m")]
A, B = np.array([10.0, 20, 30, 40]), np.array([8.0, 9, 35, 20])
COV_A = np.array([[4.0, 1, 0, 0], [1, 9, -2, 0], [0, -2, 16, 3], [0, 0, 3, 25]]) / 10
COV_B = np.diag([0.3, 0.2, 2, 1])
JES_A, JES_B = np.array([[1.0, 0, -1, 2]]), np.array([[0.5, 0.2, -1, 1], [-0.3, 0, 2, -1]])
JES = np.hstack([[JES_A[0], -JES_A[0]], JES_B])
JOINT_COV = block_diag(COV_A, COV_B) + JES.T @ JES / 2


def build_pair(binning=AXES):
    return [
        hu.Result(hu.Binning.of(binning), Estimate(values, {"data": cov}, {"jes": rows}), "test")
        for values, cov, rows in ((A, COV_A, JES_A), (B, COV_B, JES_B))
    ]


def reload(result, tmp_path):
    hu.save(result, tmp_path / "result.root")
    return hu.load(tmp_path / "result.root")


def unfold_diagonal(counts, method="fbu", luminosity_error=0.1, **options):
    response = hu.Response.from_matrix(np.eye(len(counts)))
    systematics = [hu.Systematic("lumi", scale=luminosity_error)] if luminosity_error else []
    return hu.Unfolder(response, method, systematics=systematics, **options).unfold(counts)


FORMULAS = {
    "ratio": lambda a, b: a / b,
    "sum": lambda a, b: sum([a, b, 1]),
    "difference": lambda a, b: np.float64(2) * a - b / 4,
    "product": lambda a, b: -a * b,
    "asymmetry": lambda a, b: (a - b) / (a + b),
    "powers": lambda a, b: (1 - a**2) / b + 3 / a,
    "array": lambda a, b: np.array([[1, -2], [0, 3]]) * a + b,
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_operators_and_derive_result_match_complex_step_propagation(formula):
    def evaluate(values):
        return formula(*values.reshape(2, 2, 2))

    values = np.concatenate([A, B])
    jacobian = (
        np.array([evaluate(values + 1e-20j * step).imag.ravel() for step in np.eye(8)]) * 1e20
    )
    expected = jacobian.T @ JOINT_COV @ jacobian
    for derived in (formula(*build_pair()), hu.derive_result(formula, *build_pair())):
        assert_allclose(derived.values, evaluate(values))
        assert_allclose(derived.cov, expected, rtol=1e-7, atol=1e-9 * expected.max())
        assert_allclose(derived.shifts["jes"].ravel(), JES[0] @ jacobian, atol=1e-8)
        assert derived.binning.axes[0].name == "pt"


def test_moments_have_names_and_analytic_errors():
    result, centers = unfold_diagonal([100, 300, 600], "invert"), np.arange(3)
    moments = hu.derive_result(lambda n: {"total": n.sum(), "mean": n @ centers / n.sum()}, result)
    assert moments.binning.axes[0].categories == ("total", "mean")
    assert_allclose(moments.errors[1], np.sqrt(0.45 / 1000))
    assert moments.shifts["lumi"][1] == 0 and moments.shifts["lumi"][0] < 0


def test_results_of_one_unfolding_are_fully_correlated_after_loading(tmp_path):
    a, b = build_pair()
    assert not (a / reload(a, tmp_path)).errors.any()
    assert not (pickle.loads(pickle.dumps(a)) - a).errors.any()
    restored = reload(a / b, tmp_path) * reload(b, tmp_path)
    assert_allclose(restored.cov, a.cov, atol=1e-12)
    assert not (a.project("pt") / reload(a.rebin(m=2), tmp_path)).errors.any()
    slices = {key: reload(item, tmp_path) for key, item in a.slices().items()}
    assert_allclose(hu.join_results(slices).cov, a.cov)
    assert_allclose(sum(slices.values()).cov, a.project("m").cov)
    total = reload(a.project("pt").rebin(2), tmp_path)
    assert_allclose((a / total).cov, a.normalized().cov, atol=1e-15)
    assert_allclose((a.add_uncertainty("x", cov=COV_B) - a).cov, COV_B)


def test_sparse_results_are_combined_without_dense_matrices():
    values = np.linspace(100, 200, 400)
    binning = hu.Binning.of([np.arange(21), np.arange(21)])
    a, b = (
        hu.Result(binning, Estimate(x, {"data": FactoredCovariance.from_matrix(cov)}), "test")
        for x in (values, 2 * values)
        for cov in [diags_array(x).tocsr()]
    )
    for fraction in (a / (a + b), hu.derive_result(lambda x, y: x / (x + y), a, b)):
        assert_allclose(fraction.errors.ravel() ** 2, 2 / 9 / (3 * values))
        assert isinstance(fraction._estimate.covariance_by_source["data"], FactoredCovariance)
    assert_allclose(hu.derive_result(lambda x: x / x.sum(), a).errors, a.normalized().errors)
    assert_allclose(hu.join_results({"a": a, "b": b}).errors ** 2, np.append(values, 2 * values))


def test_joined_result_has_cross_covariance_and_transforms_each_part(tmp_path):
    (a, _), (_, b) = build_pair([0, 1, 2, 4, 8]), build_pair([10, 20, 30, 50, np.inf])
    joined = reload(hu.join_results({"mass": a, "width": b}), tmp_path)
    assert_allclose(joined.cov, JOINT_COV)
    assert joined.binning.describe(5) == "width x [20, 30)"
    assert_allclose(joined.parts["width"].cov, b.cov)
    shapes = joined.normalized().density()
    assert_allclose(shapes.values[:4], a.normalized().density().values)
    assert_allclose(shapes.cov[4:, 4:], b.normalized().density().cov, atol=1e-15)
    assert not (joined / joined).errors.any()
    assert hu.join_results({"a": build_pair()[0], "b": b}).binning.describe(1).startswith("a: [0")


def test_joined_and_scaled_results_keep_profile_intervals():
    a, b = unfold_diagonal([3, 9], "profile"), unfold_diagonal([5, 1], "invert")
    joined = hu.join_results({"a": 2 * a, "b": b})
    assert_allclose(joined.interval(), np.hstack([2 * np.array(a.interval()), b.interval()]))


@pytest.mark.parametrize(
    "method", ["ibu", "invert", "bin_by_bin", "svd", "tikhonov", "ids", "gp", "profile", "fbu"]
)
def test_luminosity_cancels_exactly(method):
    first, second = (
        Measurement(3000, 0.45, 2, subdivision=1),
        Measurement(500, 0.5, 1, subdivision=1),
    )
    a, b = (
        item.build_unfolder(method).unfold(item.compute_expected().round())
        for item in (first, second)
    )
    assert np.all(a.shifts["lumi"] < 0)
    for result in (a.normalized(), (a + b).normalized(), a / b, (a - b) / (a + b)):
        assert not result.uncertainties["lumi"].any()
        assert result.uncertainties["top rate"].any()


def test_luminosity_of_cross_section_has_the_sign_of_a_systematic():
    a = unfold_diagonal([400, 900], "profile", None).cross_section(10, 0.02)
    assert_allclose(a.shifts["luminosity"], -0.02 * a.values)
    assert_allclose(a.down_shifts["luminosity"], 0.02 * a.values)


def test_posterior_ratio_has_the_intervals_of_a_beta_distribution():
    counts = np.array([[2, 30, 900], [4, 3, 1000]])
    a, b = (unfold_diagonal(row, prior="flat") for row in counts)
    fraction = a / (a + b)
    expected = beta.ppf([[0.025], [0.975]], *(counts + 1))
    assert np.all(np.abs(fraction.interval(0.95) - expected) < 0.2 * beta.std(*(counts + 1)))
    assert_allclose(((a - b) / (b + a)).samples, 2 * fraction.samples - 1, atol=1e-12)
    assert_array_equal(hu.derive_result(np.log, a).samples, np.log(a.samples))


def test_posterior_samples_stay_correlated_after_loading(tmp_path):
    a, b = (unfold_diagonal(row, samples=2000) for row in ([20, 50], [40, 10]))
    total = reload(a + b, tmp_path)
    assert_allclose((a / total + b / total).samples, 1)
    assert_allclose((reload(a.rebin(2), tmp_path) / a.rebin(2)).samples, 1)


def test_samples_of_a_posterior_and_a_classical_result_have_the_joint_covariance():
    a, b = unfold_diagonal([900, 400], luminosity_error=0.05), unfold_diagonal([500], "ibu", 0.05)
    joined = hu.join_results({"a": a, "b": b})
    assert_allclose(np.corrcoef(joined.samples.T), joined.correlation, atol=0.02)
    assert_allclose(joined.samples.std(0), joined.errors, rtol=0.02)


def test_smearing_matrix_maps_the_derived_truth_to_the_derived_result():
    matrix, truths = build_probabilities(4, 4, 0.6), [100 * A, 100 * B]
    response = hu.Response.from_matrix(matrix, truth=np.full(4, 2000))
    unfolder = hu.Unfolder(response, "tikhonov", tau=0.01)
    a = unfolder.unfold(matrix @ truths[0])
    b = unfolder.unfold(matrix @ truths[1])
    smeared = a.smearing @ truths[0]
    assert_allclose((3 * a).smearing, a.smearing)
    assert_allclose((a + a).smearing, a.smearing)
    assert_allclose(hu.join_results({"a": a, "b": b}).smearing, block_diag(a.smearing, b.smearing))
    cumulative = hu.derive_result(np.cumsum, a)
    assert_allclose(cumulative.smearing @ truths[0].cumsum(), smeared.cumsum())
    fractions = a.normalized().smearing @ (truths[0] / truths[0].sum())
    assert_allclose(fractions, smeared / smeared.sum(), rtol=2e-3)
    assert not any(hasattr(result, "smearing") for result in (a / b, a + b, a.rebin(2), a + 1))


def test_free_rates_of_one_name_are_independent():
    unfolder = hu.Unfolder(
        {"signal": hu.Response.from_matrix(np.eye(2)), "control": None},
        "profile",
        background={"signal": {"top": [300.5, 200.5]}, "control": {"top": [400.5]}},
        free_rates=["top"],
    )
    a = unfolder.unfold({"signal": [900, 700], "control": [410]})
    b = unfolder.unfold({"signal": [800, 600], "control": [390]})
    assert_allclose((a - b).uncertainties["top"], a.uncertainties["top"] + b.uncertainties["top"])
    assert not (2 * a - a - a).errors.any()


def test_shared_response_cancels_as_in_toys():
    rng, counts = np.random.default_rng(0), 2000 * build_probabilities(4, 4, 0.5)
    misses, truths = np.full(4, 500), np.array([[9e3, 7e3, 5e3, 3e3], [8e3, 5e3, 3e3, 1.5e3]])
    data = truths @ (counts / (counts.sum(0) + misses)).T
    unfolder = hu.Unfolder(hu.Response(counts, misses=misses), "invert")
    a, b = map(unfolder.unfold, data)
    toys = rng.poisson(counts, (4000, 4, 4))
    matrices = toys / (toys.sum(1) + rng.poisson(misses, (4000, 4)))[:, None]
    solutions = np.linalg.solve(matrices, data.T)
    errors = np.sqrt(np.diag((a - b).uncertainties["response"]))
    assert_allclose(errors, np.std(solutions[..., 0] - solutions[..., 1], axis=0), rtol=0.12)


def test_undefined_bins_are_unconstrained():
    a, b = unfold_diagonal([4, 9], "invert"), unfold_diagonal([2, 0], "invert")
    with pytest.warns(hu.UnfoldingWarning, match=r"not finite .* \[1\]"):
        ratio = a / b
    assert_allclose((ratio + 1).values, [3, np.nan])
    assert_allclose(ratio.errors, [2 * np.sqrt(1 / 4 + 1 / 2), np.inf], rtol=0.2)
    assert "not defined in bin 1" in repr(ratio)
    assert_allclose(hu.derive_result(np.nansum, ratio).errors, ratio.errors[0])
    with pytest.raises(hu.InputError, match="nansum"):
        hu.derive_result(np.sum, ratio)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda a, b: (a / b).project("m"), "may not be additive"),
        (lambda a, b: unfold_diagonal([4, 9], "ibu") - unfold_diagonal([4, 9], "fbu"), "same data"),
        (
            lambda a, b: a.add_uncertainty("x", cov=COV_A) - b.add_uncertainty("x", cov=COV_B),
            "no sign",
        ),
    ],
)
def test_unknown_correlation_or_meaningless_sum_warns(operation, message):
    with pytest.warns(hu.UnfoldingWarning, match=message):
        operation(*build_pair())


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda a, b: a / b.project("m"), "different bins"),
        (lambda a, b: a / b.hist, "Pass its values"),
        (lambda a, b: a + b.density(), "different units"),
        (lambda a, b: a * [1, 2, 3], r"shape \(2, 2\)"),
        (lambda a, b: a / hu.Result(a.binning, Estimate(A), "test"), "b.values"),
        (lambda a, b: hu.derive_result(a, b), "callable"),
        (lambda a, b: hu.derive_result(np.add, a, B), "takes Results"),
        (lambda a, b: hu.derive_result(lambda x: None, a), "real numbers"),
        (lambda a, b: hu.derive_result(np.sum, a, binning=[0, 1, 2]), "binning has"),
        (lambda a, b: hu.join_results([a, b]), "by name"),
        (lambda a, b: hu.join_results({}), "at least one"),
        (lambda a, b: hu.join_results({"a": a, "b": b}).project(0), "parts"),
    ],
)
def test_invalid_combination_raises_input_error(operation, message):
    with pytest.raises(hu.InputError, match=message):
        operation(*build_pair())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("invert", {}),
        pytest.param("profile", {}, marks=pytest.mark.exhaustive),
        pytest.param("fbu", {"samples": 2000}, marks=pytest.mark.exhaustive),
    ],
)
def test_ratio_with_shared_systematics_has_unit_pulls(method, options):
    pulls, is_covered = compute_ratio_pulls(method, 300, **options)
    assert 0.9 < np.sqrt(np.mean(pulls**2)) < 1.1
    assert 0.63 < is_covered.mean() < 0.73


def test_families_are_correlated_member_by_member():
    efficiencies = 0.5 * (1 + 0.05 * np.random.default_rng(0).normal(size=(12, 1, 2))) * np.eye(2)

    def unfold(counts, member_count=12):
        family = hu.Systematic.from_replicas("pdf", list(efficiencies[:member_count]))
        response = hu.Response.from_matrix(np.eye(2) / 2)
        return hu.Unfolder(response, "invert", systematics=[family]).unfold(counts)

    a = unfold([400, 900])
    assert a.uncertainties["pdf"].any() and not (a / unfold([50, 70])).uncertainties["pdf"].any()
    with pytest.raises(hu.InputError, match="different numbers of variations"):
        a / unfold([50, 70], 5)
