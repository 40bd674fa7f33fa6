"""The noise of variations, and the choice of the systematics that are fitted."""

import pickle

import hist
import numpy as np
import pytest

import hepunfold as hu
from hepunfold.problem.variation_noise import compute_noise_variances
from tests.cases.toy_problems import build_matrix, draw_events, draw_response

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")

EDGES = np.linspace(20, 120, 31), np.linspace(20, 120, 11)
TRUTH = 20_000 * np.exp(-np.arange(5) / 2)
MATRIX = build_matrix(5, 20, 0.4)


def fill_response(*columns):
    return hu.Response.empty(*EDGES).fill(*columns)


def fill_variation(kind, measured, truth, weights, rng):
    columns_by_kind = {
        "independent": lambda: (*draw_events(rng, truth.size, 0, 30, 1.02), 1.0),
        "shifted": lambda: (1.005 * measured, truth, weights),
        "smeared": lambda: (measured * rng.normal(1, 0.02, truth.size), truth, weights),
        "random weights": lambda: (measured, truth, weights * rng.normal(1, 0.5, truth.size)),
        "smooth weights": lambda: (measured, truth, weights * (1 + 0.1 * np.sin(measured / 10))),
        "truth weights": lambda: (measured, truth, weights * (1 + truth / 300)),
        "rescaled": lambda: (measured, truth, 1.05 * weights),
    }
    return fill_response(*columns_by_kind[kind]())


def list_unfitted(response, data, systematics, **options):
    unfolder = hu.Unfolder(response, "profile", systematics=systematics, **options)
    return unfolder.unfold(data).diagnostics.get("unfitted", [])


def build_histogram(counts, weights):
    histogram = hist.new.Reg(len(counts), 0, len(counts)).Weight()
    histogram[...] = np.column_stack([counts * weights, counts * weights**2])
    return histogram


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("kind", "is_noisy"),
    [
        ("independent", True),
        ("shifted", True),
        ("smeared", True),
        ("random weights", True),
        ("smooth weights", False),
        ("truth weights", False),
        ("rescaled", False),
    ],
)
def test_only_noisy_response_is_unfitted(rng, kind, is_noisy, is_weighted):
    measured, truth = draw_events(rng, 50_000, 0, 30)
    weights = rng.gamma(4, 0.25, truth.size) if is_weighted else 1.0
    systematic = hu.Systematic("a", response=fill_variation(kind, measured, truth, weights, rng))
    data = np.histogram(draw_events(rng, 40_000, 0, 30)[0], EDGES[0])
    unfitted = list_unfitted(fill_response(measured, truth, weights), data, [systematic])
    assert unfitted == ["a"] * is_noisy


@pytest.mark.parametrize("kind", ["independent", "shifted", "smeared", "random weights"])
def test_noise_variances_bound_the_scatter_of_repeated_simulations(rng, kind):
    differences, variances = [], []
    truth_counts = -np.diff(np.exp(-EDGES[1] / 30))
    for _ in range(10):
        measured, truth = draw_events(rng, 20_000, 0, 30)
        varied = fill_variation(kind, measured, truth, 1.0, rng)
        unfolder = hu.Unfolder(
            fill_response(measured, truth), "ibu", systematics=hu.Systematic("a", response=varied)
        )
        problem, data = unfolder.problem, unfolder.read(np.ones(30))
        (variation,) = problem.systematics[0].variations
        varied_problem = problem.apply_variation(variation)
        differences.append(varied_problem.fold(truth_counts) - problem.fold(truth_counts))
        variances.append(compute_noise_variances(problem, variation, data, truth_counts))
    ratio = np.mean(np.var(differences, 0, ddof=1) / np.mean(variances, 0))
    assert 0.4 < ratio < 1.25


def test_noise_is_judged_against_the_data(rng):
    nominal, varied = (draw_response(rng, scale * MATRIX, 30 * TRUTH) for scale in (1, 1.05))
    systematics = [hu.Systematic("a", response=varied)]
    assert list_unfitted(nominal, rng.poisson(MATRIX @ TRUTH), systematics) == ["a"]
    assert list_unfitted(nominal, rng.poisson(MATRIX @ TRUTH / 100), systematics) == []


def test_square_response_absorbs_noise_unless_regularized(rng):
    matrix = build_matrix(5, 5, 0.4)
    nominal, varied = (draw_response(rng, scale * matrix, TRUTH) for scale in (1, 1.05))
    arguments = nominal, rng.poisson(matrix @ TRUTH), [hu.Systematic("a", response=varied)]
    assert list_unfitted(*arguments) == []
    assert list_unfitted(*arguments, tau=1e-4) == ["a"]


def test_noise_of_many_pairs_does_not_move_posterior_mean(rng):
    """Each pair's even part holds the nominal noise, although a square response absorbs it."""
    matrix = build_matrix(5, 5, 0.4)
    systematics = [
        hu.Systematic(f"s{index}", response=[draw_response(rng, matrix, TRUTH) for _ in range(2)])
        for index in range(20)
    ]
    response, data = draw_response(rng, matrix, TRUTH), rng.poisson(matrix @ TRUTH)
    expected = hu.Unfolder(response, "fbu", samples=2000).unfold(data)

    result = hu.Unfolder(response, "fbu", samples=2000, systematics=systematics).unfold(data)

    np.testing.assert_allclose((result.values - expected.values) / expected.errors, 0, atol=1)


def test_rescaled_rows_of_a_noisy_matrix_are_fitted(rng):
    counts = rng.poisson(MATRIX * TRUTH)
    systematics = [hu.Systematic("a", response=counts * rng.uniform(0.9, 1.1, (20, 1)))]
    response = hu.Response(counts, truth=np.rint(TRUTH))
    assert list_unfitted(response, rng.poisson(MATRIX @ TRUTH), systematics) == []


def test_only_noisy_backgrounds_and_data_are_unfitted(rng):
    counts, factors = rng.poisson(1000, 20), rng.uniform(0.9, 1.1, 20)
    data = rng.poisson(MATRIX @ TRUTH + 500)
    systematics = [
        hu.Systematic("rate", scale={"background": 0.1}),
        hu.Systematic("reweighted", background=build_histogram(counts, 0.5 * factors)),
        hu.Systematic("independent", background=build_histogram(rng.poisson(1100, 20), 0.5)),
        hu.Systematic("calibration", data=data * np.linspace(0.98, 1.02, 20)),
        hu.Systematic("selection", data=rng.binomial(data, 0.9)),
    ]
    response = hu.Response.from_matrix(MATRIX, truth=TRUTH)
    unfitted = list_unfitted(response, data, systematics, background=build_histogram(counts, 0.5))
    assert unfitted == ["independent", "selection"]


@pytest.mark.parametrize("constrain", [True, False])
def test_constrain_applies_to_filled_variation_and_is_saved(rng, tmp_path, constrain):
    measured, truth = draw_events(rng, 20_000, 0, 30)
    response = fill_response(measured, truth)
    response.fill(1.02 * measured, truth, variation="scaleUp")
    response.fill(0.98 * measured, truth, variation="scaleDown")
    response.fill(measured, truth, 1.02, variation="weight")
    systematics = [hu.Systematic(name, constrain=constrain) for name in ("scale", "weight")]
    unfolder = hu.Unfolder(response, "profile", systematics=systematics)
    hu.save(unfolder, tmp_path / "unfolder.root")

    for copy in hu.load(tmp_path / "unfolder.root"), pickle.loads(pickle.dumps(unfolder)):
        diagnostics = copy.unfold(response.measured).diagnostics
        assert diagnostics.get("unfitted") == (None if constrain else ["scale", "weight"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([{"scale": 0.1, "constrain": "no"}], "True, False or None"),
        ([{"constrain": True}], "no varied input"),
        ([{"scale": 0.1, "constrain": True}, {"constrain": False}], "both constrain=True"),
    ],
)
def test_invalid_constrain_raises(arguments, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Unfolder(
            hu.Response.from_matrix(MATRIX),
            "profile",
            systematics=[hu.Systematic("a", **keywords) for keywords in arguments],
        )


@pytest.mark.parametrize("method", ["profile", "fbu"])
def test_interpolation_does_not_constrain_efficiencies_of_truth_bins(method):
    """No number of events can tell such a variation from another truth spectrum."""
    truth, changes = 1000 * TRUTH, 0.02 * np.cos(np.outer(range(1, 7), range(5)))
    systematics = [
        hu.Systematic(name, response=MATRIX * (1 + change))
        for name, change in zip("abcdef", changes, strict=True)
    ]
    response = hu.Response.from_matrix(MATRIX, truth=truth)

    result = hu.Unfolder(response, method, systematics=systematics).unfold(MATRIX @ truth)

    data_cov = np.linalg.inv(MATRIX.T / (MATRIX @ truth) @ MATRIX)
    np.testing.assert_allclose(result.errors, truth * np.hypot.reduce(changes), rtol=0.04)
    np.testing.assert_allclose(
        result.uncertainties["data"].diagonal(), data_cov.diagonal(), rtol=0.15
    )
