"""The options of docs/migrating.md reproduce the stored results of TUnfold."""

import json
from pathlib import Path

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu

DIRECTORY = Path(__file__).parents[1] / "data" / "tunfold"
FILE = DIRECTORY / "cases.root"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
MAX_SIGMAS, ERROR_RTOL = 0.01, 0.01
# The constructor of TUnfoldDensity with its default arguments.
DEFAULTS = {
    "tunfold_conventions": True,
    "bias": "zero",
    "area": True,
    "density": True,
    "axis_steering": "*[UOB]",
}


def read_response(key):
    return hu.Response(f"{FILE}:{key}", truth_axes=0, flow="truth")


def list_scans(name, tau, **scan_options):
    return [(name, {"tau": tau}), (f"{name} l_curve", {"scan": "l_curve", **scan_options})]


def assert_matches_tunfold(result, name, background_keys=()):
    background = sum(uproot.open(FILE)[key].values() for key in background_keys)
    expected = EXPECTED[name]
    sigmas = np.array(expected["errors"]["data"])
    is_fitted = sigmas > 0
    pulls = (result.values - expected["values"])[is_fitted] / sigmas[is_fitted]
    assert np.abs(pulls).max() < MAX_SIGMAS
    for source, errors in expected["errors"].items():
        cov = result.cov if source == "total" else result.uncertainties[source]
        assert_allclose(np.sqrt(np.diag(cov)), errors, rtol=ERROR_RTOL, err_msg=source)
    diagnostics = result.diagnostics
    assert diagnostics["tau"] == pytest.approx(expected["tau"], rel=1e-3)
    assert diagnostics["chi2_data"] == pytest.approx(expected["chi2A"], rel=1e-3)
    assert diagnostics["chi2_penalty"] == pytest.approx(expected["chi2L"], rel=1e-3)
    assert_allclose(result.folded - background, expected["folded"], rtol=1e-3, atol=1e-3)
    sources = [name for name in result.uncertainties if name.startswith(("data", "background"))]
    correlations = result.global_correlation(*sources)
    assert np.nanmean(correlations) == pytest.approx(expected["rho_average"], rel=1e-3)
    assert np.nanmax(correlations) == pytest.approx(expected["rho_maximum"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("1 fixed", {"tau": 0.003}),
        ("1 l_curve", {"scan": "l_curve"}),
        ("1 l_curve range", {"scan": "l_curve", "scan_points": 20, "tau_range": (1e-4, 0.1)}),
    ],
)
def test_background_and_systematics(name, options):
    unfolder = hu.Unfolder(
        read_response("migration1"),
        "tikhonov",
        background={"qcd": f"{FILE}:background1"},
        systematics=[
            hu.Systematic("background1", scale={"qcd": 0.1}),
            hu.Systematic("varied1", response=f"{FILE}:varied1"),
        ],
        **DEFAULTS | options,
    )
    assert_matches_tunfold(unfolder.unfold(f"{FILE}:data1"), name, ["background1"])


@pytest.mark.parametrize(
    ("name", "options"), [("2 fixed", {"tau": 0.01}), ("2 l_curve", {"scan": "l_curve"})]
)
def test_regularized_bin_ranges(name, options):
    response, identity = read_response("migration2"), np.eye(22)
    penalty = np.vstack(
        [
            np.diff(identity[1:7], 2, axis=0),
            np.diff(identity[11:21], 2, axis=0),
            0.1 * identity[8],
            0.5 * (identity[11] - identity[6]),
        ]
    )
    unfolder = hu.Unfolder(
        response,
        "tikhonov",
        tunfold_conventions=True,
        area=True,
        penalty=penalty,
        bias=1.2 * response.truth,
        **options,
    )
    assert_matches_tunfold(unfolder.unfold(f"{FILE}:data2"), name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (name, options | scan)
        for prefix, options in {
            "3 size": {"penalty": "size"},
            "3 derivative": {"penalty": "derivative", "axis_steering": "*[b]"},
            "3 curvature": {},
            "3 no density": {"density": False, "axis_steering": "*[UB]"},
        }.items()
        for name, scan in list_scans(prefix, 0.02)
    ],
)
def test_variable_bins_with_flow(name, options):
    unfolder = hu.Unfolder(
        read_response("migration3"),
        "tikhonov",
        background={"a": f"{FILE}:background3a", "b": f"{FILE}:background3b"},
        systematics=[
            hu.Systematic("background3a", scale={"a": 0.2}),
            hu.Systematic("background3b", scale={"b": 0.1}),
            hu.Systematic("varied3", response=f"{FILE}:varied3"),
        ],
        **DEFAULTS | options,
    )
    assert_matches_tunfold(unfolder.unfold(f"{FILE}:data3"), name, ["background3a", "background3b"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        case
        for prefix in ("4 area", "4 unconstrained", "4 unit errors")
        for case in list_scans(prefix, 0.05, scan_points=50)
    ],
)
def test_low_counts(name, options):
    data = uproot.open(FILE)["data4"].values()
    assert not data.all()
    cov = np.diag(np.where(data > 0, data, 1)) if "unit errors" in name else None
    options = DEFAULTS | options | {"penalty": "size", "area": "unconstrained" not in name}
    unfolder = hu.Unfolder(read_response("migration4"), "tikhonov", **options)
    assert_matches_tunfold(unfolder.unfold(data, cov=cov), name)


@pytest.mark.parametrize(
    ("suffix", "scan"),
    [
        ("", {"tau": 0.03}),
        (" mean", {"scan": "global_correlation"}),
        (" max", {"scan": "max_global_correlation"}),
    ],
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("5 curvature", {"axis_steering": "*[B]"}),
        ("5 signal", {"axis_steering": "pt[UOB];eta[N]", "penalty_region": "signal"}),
        ("5 size", {"penalty": "size"}),
    ],
)
def test_binning_with_several_nodes(name, options, suffix, scan):
    response = hu.Response(
        f"{FILE}:migration5",
        truth_axes=0,
        truth_binning=f"{FILE}:generator",
        measured_binning=f"{FILE}:detector",
    )
    unfolder = hu.Unfolder(response, "tikhonov", **DEFAULTS | options | scan)
    assert_matches_tunfold(unfolder.unfold(f"{FILE}:data5"), name + suffix)


def test_density_without_steering_penalizes_every_node():
    """A density that is linear in each node has no penalty, and any other is smoothed."""
    binning = hu.read_binning(f"{FILE}:generator")
    counts = 100 * np.eye(binning.size)
    response = hu.Response(counts, truth_binning=binning, measured_binning=binning)
    unfolder = hu.Unfolder(response, "tikhonov", tau=100, bias="zero", density=True)
    low, high = binning.bounds("mass")
    is_control = np.isfinite(low)
    linear = 100 * binning.volumes
    linear[is_control] *= 1 + low[is_control] + high[is_control]
    assert_allclose(unfolder.unfold(linear).values, linear, rtol=1e-6)
    for index in (np.flatnonzero(is_control)[1], 2):
        peaked = linear + 500 * np.eye(binning.size)[index]
        assert unfolder.unfold(peaked).values[index] < peaked[index] - 100


def test_flags_reproduce_tunfold(run_command):
    outcome = run_command(
        f"unfold --response {FILE}:migration4 --truth-axes x --flow truth --data {FILE}:data4 "
        "--method tikhonov --tunfold-conventions --bias zero --area --density --penalty size "
        "--axis-steering '*[UOB]' --scan l_curve --scan-points 50 -o result.root"
    )
    assert outcome.exit_code == 0, outcome.output
    assert_matches_tunfold(hu.load("result.root"), "4 area l_curve")


def test_yaml_keys_reproduce_tunfold(run_command):
    Path("analysis.yaml").write_text(f"""
response: {{migration: "{FILE}:migration5", truth_axes: x}}
truth_binning: {FILE}:generator
measured_binning: {FILE}:detector
data: {FILE}:data5
method:
  tikhonov:
    tunfold_conventions: true
    bias: zero
    area: true
    density: true
    axis_steering: pt[UOB];eta[N]
    penalty_region: signal
    scan: max_global_correlation
outputs: {{result: result.root}}
""")
    outcome = run_command("run analysis.yaml")
    assert outcome.exit_code == 0, outcome.output
    assert_matches_tunfold(hu.load("result.root"), "5 signal max")


def test_penalty_file_and_tau_range_as_flags(run_command):
    np.savetxt("penalty.csv", np.diff(np.eye(22), 2, axis=0)[1:5], delimiter=",")
    outcome = run_command(
        f"unfold --response {FILE}:migration2 --truth-axes x --flow truth --data {FILE}:data2 "
        "--method tikhonov --penalty penalty.csv --tau-range 1e-4,0.1 -o result.root"
    )
    assert outcome.exit_code == 0, outcome.output
    penalty = np.loadtxt("penalty.csv", delimiter=",")
    unfolder = hu.Unfolder(
        read_response("migration2"), "tikhonov", penalty=penalty, tau_range=(1e-4, 0.1)
    )
    assert_allclose(hu.load("result.root").values, unfolder.unfold(f"{FILE}:data2").values)


def test_fake_bin_reproduces_single_truth_flow_bin():
    unfolder = hu.Unfolder(
        hu.Response(f"{FILE}:migration1", truth_axes=0),
        "tikhonov",
        background={"qcd": f"{FILE}:background1"},
        systematics=[
            hu.Systematic("background1", scale={"qcd": 0.1}),
            hu.Systematic("varied1", response=f"{FILE}:varied1"),
        ],
        fake_model="bin",
        tau=0.003,
        **DEFAULTS,
    )
    result, expected = unfolder.unfold(f"{FILE}:data1"), EXPECTED["1 fixed"]
    assert_allclose(result.values, expected["values"][1:-1], atol=MAX_SIGMAS * result.errors.min())
    assert_allclose(result.errors, expected["errors"]["total"][1:-1], rtol=ERROR_RTOL)
