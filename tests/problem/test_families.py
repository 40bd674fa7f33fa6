"""Envelopes and replicas, against the spectra that their members give one by one."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.result.error_bars import compute_signed_shifts
from tests.cases.large import BandedProblem

MATRIX = np.array([[0.6, 0.1, 0], [0.15, 0.55, 0.1], [0, 0.1, 0.6]])
TRUTH = np.array([40_000.0, 20_000, 10_000])
BACKGROUND = np.array([3000.5, 2000.5, 500.5])
DATA = MATRIX @ TRUTH + BACKGROUND
RESPONSE = hu.Response.from_matrix(MATRIX, truth=TRUTH)
_RNG = np.random.default_rng(0)
# Their mean is 2% above the nominal matrix, which is no part of their covariance.
REPLICAS = MATRIX * (
    1.02 + 0.02 * _RNG.normal(size=(30, 1, 3)) + 0.01 * _RNG.normal(size=(30, 1, 1))
)
BACKGROUND_REPLICAS = BACKGROUND * (1 + 0.1 * _RNG.normal(size=(30, 3)))
SCALES = (
    MATRIX
    * np.array([[1.05, 1.05, 1.05], [0.97, 0.97, 0.97], [0.98, 1, 1.07], [1.01, 1, 1]])[:, None]
)


def unfold(method, systematics=(), matrix=MATRIX, background=BACKGROUND, **options):
    response = hu.Response.from_matrix(matrix, truth=TRUTH)
    unfolder = hu.Unfolder(
        response, method, background=background, systematics=systematics, **options
    )
    return unfolder.unfold(DATA)


def assert_covariances_close(actual, expected, tolerance):
    errors = np.sqrt(np.diag(expected))
    assert np.abs((actual - expected) / np.outer(errors, errors)).max() < tolerance


@pytest.mark.parametrize(
    ("method", "constrain", "tolerance"),
    [
        ("invert", None, 1e-9),
        ("ibu", None, 1e-9),
        ("profile", None, 0.02),
        ("fbu", None, 0.05),
        ("profile", True, 0.03),
        pytest.param("fbu", True, 0.05, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_replicas_give_sample_covariance(method, constrain, tolerance):
    systematic = hu.Systematic.from_replicas(
        "pdf", REPLICAS, background=BACKGROUND_REPLICAS, constrain=constrain
    )
    result = unfold(method, [systematic])
    reference_method = "ibu" if method == "ibu" else "invert"
    # Fitted parameters move the nominal inputs by the deviations from the mean replica.
    matrices, backgrounds = (
        replicas - replicas.mean(0) + nominal if constrain else replicas
        for replicas, nominal in ((REPLICAS, MATRIX), (BACKGROUND_REPLICAS, BACKGROUND))
    )
    spectra = [
        unfold(reference_method, (), matrix, background, errors=None).values
        for matrix, background in zip(matrices, backgrounds, strict=True)
    ]
    assert_covariances_close(result.uncertainties["pdf"], np.cov(spectra, rowvar=False), tolerance)
    assert_allclose(sum(result.uncertainties.values()), result.cov, atol=1e-6)
    assert_allclose(result.values, unfold(method).values, rtol=0.003)


@pytest.mark.parametrize(
    ("method", "tolerance"), [("invert", 1e-9), ("profile", 1e-3), ("fbu", 0.03)]
)
def test_envelope_is_largest_deviation(method, tolerance):
    result = unfold(method, [hu.Systematic.from_envelope("scale", SCALES)])
    members = [
        hu.Systematic(str(index), response=matrix, constrain=False)
        for index, matrix in enumerate(SCALES)
    ]
    shifts = np.array([*unfold(method, members).shifts.values()])
    assert_allclose(np.diag(result.uncertainties["scale"]) ** 0.5, abs(shifts).max(0), tolerance)
    limits = [result.shifts["scale"], result.down_shifts["scale"]]
    assert_allclose(compute_signed_shifts(result, "scale"), limits, 1e-3)
    assert_allclose(limits, [shifts.max(0), shifts.min(0)], 2 * tolerance)
    lower, upper = result.interval()
    assert_allclose((upper - lower) / 2, result.errors, rtol=0.03)


def test_envelope_keeps_shape_uncertainty_under_larger_normalization():
    members = MATRIX * np.array([[1.05] * 3, [0.95] * 3, [0.98, 1, 1.02], [1.02, 1, 0.98]])[:, None]
    result = unfold("invert", [hu.Systematic.from_envelope("scale", members)]).normalized()
    shifts = [unfold("invert", (), item).normalized().values - result.values for item in members]
    errors = np.sqrt(np.diag(result.uncertainties["scale"]))
    assert_allclose(errors[[0, 2]], np.abs(shifts).max(0)[[0, 2]], rtol=0.15)


def test_envelope_of_one_variation_is_symmetrized():
    expected = unfold("ibu", [hu.Systematic("scale", response=SCALES[0])])
    result = unfold("ibu", [hu.Systematic.from_envelope("scale", SCALES[:1])])
    assert_allclose(result.cov, expected.cov)


@pytest.mark.parametrize("method", ["invert", "profile"])
def test_members_are_correlated_between_channels(method):
    factors = 1 + 0.02 * np.random.default_rng(1).normal(size=20)
    members = [MATRIX * factor for factor in factors]
    unfolder = hu.Unfolder(
        {"ee": RESPONSE, "mumu": RESPONSE},
        method,
        systematics=[hu.Systematic.from_replicas("pdf", {"ee": members, "mumu": iter(members)})],
    )
    result = unfolder.unfold(dict.fromkeys(["ee", "mumu"], MATRIX @ TRUTH))
    expected = np.var(1 / factors, ddof=1) * np.outer(TRUTH, TRUTH)
    assert_covariances_close(result.uncertainties["pdf"], expected, 1e-3)


@pytest.mark.parametrize("method", ["invert", "profile"])
def test_free_rate_absorbs_normalization_of_background_replicas(method):
    factors, sideband = 1 + 0.1 * np.random.default_rng(1).normal(size=(10, 1)), np.array([9e4])
    replicas = {"signal": {"top": factors * BACKGROUND}, "sideband": {"top": factors * sideband}}
    unfolder = hu.Unfolder(
        {"signal": RESPONSE, "sideband": None},
        method,
        background={"signal": {"top": BACKGROUND}, "sideband": {"top": sideband}},
        systematics=[hu.Systematic.from_replicas("pdf", background=replicas)],
        free_rates=["top"],
    )
    result = unfolder.unfold({"signal": DATA, "sideband": sideband})
    assert np.all(np.diag(result.uncertainties["pdf"]) < 0.01 * np.diag(result.cov))


@pytest.mark.parametrize("method", ["ibu", "profile"])
def test_batch_errors_and_saved_unfolder_match(method, tmp_path):
    systematics = [
        hu.Systematic.from_replicas("pdf", REPLICAS),
        hu.Systematic.from_envelope("scale", SCALES, data=DATA * [[1], [1.01], [1], [0.95]]),
    ]
    unfolder = hu.Unfolder(RESPONSE, method, background=BACKGROUND, systematics=systematics)
    result = unfolder.unfold(DATA)
    assert_allclose(unfolder.unfold_many([DATA, DATA]).errors[0], result.errors, rtol=1e-4)
    hu.save(unfolder, tmp_path / "unfolder.root")
    for copy in (hu.load(tmp_path / "unfolder.root"), pickle.loads(pickle.dumps(unfolder))):
        assert_allclose(copy.unfold(DATA).cov, result.cov)


def test_sparse_members_match_dense_members():
    problem = BandedProblem(400, 300, 6)
    covariances = []
    for case in (problem, replace(problem, is_sparse=False)):
        members = [item.response for item in case.generate_systematics()]
        systematics = [hu.Systematic.from_replicas("pdf", members)]
        unfolder = hu.Unfolder(
            case.build_response(), "ibu", systematics=systematics, bias_uncertainty=False
        )
        covariances.append(unfolder.unfold(case.draw_data()).uncertainties["pdf"])
    assert_covariances_close(*covariances, 1e-6)


def build_filled_response(name_pattern):
    nominal = RESPONSE.simulation
    variations = {
        name_pattern.format(index): hu.Response.from_matrix(matrix, truth=TRUTH).simulation
        for index, matrix in enumerate(REPLICAS)
    }
    binnings = RESPONSE.measured_binning, RESPONSE.truth_binning
    return hu.Response.from_simulation(*binnings, nominal, variations)


@pytest.mark.parametrize("name_pattern", ["pdf{}", "pdf_{:03}", "pdf[{}]"])
def test_numbered_family_requires_combine(name_pattern):
    response = build_filled_response(name_pattern)
    with pytest.raises(hu.InputError, match=r"30 variations.*Systematic\('pdf', combine="):
        hu.Unfolder(response, "invert")
    systematics = [hu.Systematic("pdf", combine="replicas")]
    result = hu.Unfolder(response, "invert", background=BACKGROUND, systematics=systematics).unfold(
        DATA
    )
    expected = unfold("invert", [hu.Systematic.from_replicas("pdf", REPLICAS)])
    assert_allclose(result.uncertainties["pdf"], expected.uncertainties["pdf"])


def test_quadrature_keeps_independent_sources():
    systematics = [hu.Systematic("hessian", combine="quadrature", members=["ev*", "!ev0"])]
    unfolder = hu.Unfolder(build_filled_response("ev{}"), "invert", systematics=systematics)
    result = unfolder.unfold(MATRIX @ TRUTH)
    shifts = np.array([np.linalg.solve(matrix, MATRIX @ TRUTH) - TRUTH for matrix in REPLICAS[1:]])
    assert_allclose(result.groups["hessian"], shifts.T @ shifts)
    assert {"ev0", "ev29"} <= result.uncertainties.keys()


def test_declared_systematics_need_combine_only_if_named_like_replicas():
    def declare_systematics(stem):
        return [hu.Systematic(f"{stem}{i}", response=item) for i, item in enumerate(REPLICAS)]

    hu.Unfolder(RESPONSE, "invert", systematics=declare_systematics("jes"))
    with pytest.raises(hu.InputError, match="numbered family"):
        hu.Unfolder(RESPONSE, "invert", systematics=declare_systematics("PDF"))


@pytest.mark.parametrize(
    ("build_systematics", "message"),
    [
        (lambda: [hu.Systematic.from_replicas("pdf", REPLICAS[:2])], "at least 3"),
        (lambda: [hu.Systematic.from_envelope("pdf", [])], "at least one"),
        (lambda: [hu.Systematic.from_envelope("pdf", RESPONSE)], "must be a list"),
        (lambda: [hu.Systematic.from_envelope("pdf", SCALES, data=[DATA])], r"\[1, 4\] variations"),
        (lambda: [hu.Systematic("pdf", response=list(SCALES))], "from_envelope"),
        (lambda: [hu.Systematic("pdf", combine="replica")], "Did you mean 'replicas'"),
        (lambda: [hu.Systematic("pdf", combine="envelope")], "no variation matches"),
        (lambda: [hu.Systematic("pdf", combine="envelope", scale=0.1)], "does not apply"),
        (lambda: [hu.Systematic("pdf", members="a*")], "needs combine"),
        (
            lambda: [hu.Systematic.from_envelope("pdf", SCALES), hu.Systematic("pdf", scale=0.1)],
            "given twice",
        ),
    ],
)
def test_invalid_family_raises(build_systematics, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Unfolder(RESPONSE, "invert", systematics=build_systematics())


def test_histfactory_parameters_give_covariance_of_replicas():
    systematics = [hu.Systematic.from_replicas("pdf", REPLICAS)]
    unfolder = hu.Unfolder(RESPONSE, "profile", systematics=systematics)
    workspace = hu.histfactory_workspace(unfolder, MATRIX @ TRUTH)
    modifiers = workspace["channels"][0]["samples"][0]["modifiers"]
    changes = [item["data"]["hi"] - 1 for item in modifiers if item["name"].startswith("pdf[")]
    expected = np.std((REPLICAS @ TRUTH)[:, 0], ddof=1) / (MATRIX @ TRUTH)[0]
    assert_allclose(np.linalg.norm(changes), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["invert", "profile"])
def test_toys_have_unit_pull_width(method):
    systematics = [
        hu.Systematic.from_replicas("pdf", REPLICAS[:10]),
        hu.Systematic.from_envelope("scale", SCALES),
    ]
    unfolder = hu.Unfolder(RESPONSE, method, background=BACKGROUND, systematics=systematics)
    study = hu.studies.coverage(unfolder, DATA, toys=150)
    assert_allclose(study.pull_width, 1, atol=0.2)
    assert hu.studies.refolding(unfolder, DATA).verdict != "failed"
