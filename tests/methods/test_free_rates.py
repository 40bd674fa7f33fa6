"""Control regions and free background rates, against closed forms and toys."""

import json
import pickle

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.toy_problems import (
    assert_not_inflated,
    build_matrix,
    build_unfolder,
    compute_unbiased_errors,
    stack_bins,
)

TRUTH = np.array([10_000.0, 5000.0])
MATRIX = np.array([[0.7, 0.1], [0.1, 0.7], [0, 0]])
TOP = np.array([2000.5, 2000.5, 10_000.5])
REGIONS = {"signal": slice(0, 2), "sideband": slice(2, 3)}


def split_regions(values):
    return {name: values[..., bins] for name, bins in REGIONS.items()}


def build_sideband_unfolder(method, top=TOP, **options):
    responses = {"signal": hu.Response.from_matrix(MATRIX[:2], truth=TRUTH), "sideband": None}
    background = {name: {"top": values} for name, values in split_regions(top).items()}
    return build_unfolder(responses, method, background=background, **options)


def compute_joint_covariance(matrix, templates, expected):
    """Return the Cramer-Rao bound on (truth, rates)."""
    jacobian = np.column_stack([matrix, *templates])
    return np.linalg.inv(jacobian.T / expected @ jacobian)


@pytest.mark.parametrize("layout", ["bin", "channel", "none"])
@pytest.mark.parametrize("method", ["profile", "fbu"])
def test_control_region(method, layout):
    """A measured bin or channel without signal constrains the background rate."""
    data = np.round(MATRIX @ TRUTH + 1.3 * TOP)
    response, background = hu.Response.from_matrix(MATRIX, truth=TRUTH), {"top": TOP}
    if layout != "bin":
        response = {k: hu.Response.from_matrix(MATRIX[v], truth=TRUTH) for k, v in REGIONS.items()}
        background = {name: {"top": values} for name, values in split_regions(TOP).items()}
        data = split_regions(data)
    if layout == "none":
        response["sideband"] = None
    systematics = [hu.Systematic("rate", scale={"top": 0.5})]
    unfolder = build_unfolder(response, method, background=background, systematics=systematics)
    result = unfolder.unfold(data)
    pull, constraint = result.pulls["rate"]
    assert abs(pull - 0.6) <= 0.07 and 0.015 <= constraint <= 0.035
    assert np.all(np.abs(result.values - TRUTH) <= result.errors)
    assert_not_inflated([result.errors], compute_unbiased_errors(MATRIX, TRUTH, 1.3 * TOP))
    assert not result.diagnostics["ignored"]


@pytest.mark.parametrize("method", ["profile", "fbu"])
def test_constant_control_region_tests_the_model_only(method):
    unfolder = build_sideband_unfolder(method)
    results = [
        unfolder.unfold(split_regions(MATRIX @ TRUTH + TOP + [0, 0, excess])) for excess in (0, 500)
    ]
    assert_allclose(results[0].values, results[1].values)
    assert results[1].diagnostics["ndf"] == 1
    assert results[1].diagnostics["chi2"] == pytest.approx(25, rel=0.05)


@pytest.mark.parametrize("rate", [1.3, 0.02, 40])
@pytest.mark.parametrize("method", ["profile", "fbu", "invert", "bin_by_bin"])
def test_free_rate_matches_closed_form(method, rate):
    expected = MATRIX @ TRUTH + rate * TOP
    result = build_sideband_unfolder(method, free_rates=["top"]).unfold(split_regions(expected))
    cov = compute_joint_covariance(MATRIX, [TOP], expected)
    errors, tolerance = np.sqrt(np.diag(cov)), 0.1 if method == "fbu" else 0.002
    value, error = result.rates["top"]
    assert np.all(np.abs([*result.values, value] - np.append(TRUTH, rate)) < tolerance * errors)
    assert error == pytest.approx(errors[2], rel=tolerance)
    assert not result.pulls and not result.diagnostics["ignored"]
    assert_allclose(result.folded, expected, rtol=tolerance / 10)
    if method != "bin_by_bin":
        share = np.outer(cov[:2, 2], cov[:2, 2]) / cov[2, 2]
        assert_allclose(result.uncertainties["top"], share, rtol=2 * tolerance)
        assert_allclose(result.errors, errors[:2], rtol=tolerance)


@pytest.mark.parametrize("method", ["profile", "fbu", "invert"])
def test_two_rates_from_shapes_alone(method):
    matrix, truth = build_matrix(4, 24, 0.3), np.array([9000.0, 7000, 5000, 3000])
    shapes = {"qcd": 2000.1 * np.exp(-np.arange(24) / 3), "z": 500.1 * (np.arange(24) % 3)}
    expected = matrix @ truth + 0.7 * shapes["qcd"] + 1.5 * shapes["z"]
    response = hu.Response.from_matrix(matrix, truth=truth)
    unfolder = build_unfolder(response, method, background=shapes, free_rates=list(shapes))
    result, tolerance = unfolder.unfold(expected), 0.1 if method == "fbu" else 0.002
    errors = np.sqrt(np.diag(compute_joint_covariance(matrix, shapes.values(), expected)))
    rates, rate_errors = np.transpose(list(result.rates.values()))
    assert np.all(np.abs([*result.values, *rates] - np.r_[truth, 0.7, 1.5]) < tolerance * errors)
    assert_allclose([*result.errors, *rate_errors], errors, rtol=tolerance)
    fixed_errors = compute_unbiased_errors(matrix, truth, expected - matrix @ truth)
    assert_allclose(np.diag(result.uncertainties["data"]) ** 0.5, fixed_errors, rtol=tolerance)
    assert result.diagnostics["ndf"] == 18


@pytest.mark.parametrize("method", ["profile", "invert"])
def test_free_rate_absorbs_a_normalization_systematic(method):
    """Only the ratio of the signal region to the sideband matters."""
    data = split_regions(MATRIX @ TRUTH + 1.3 * TOP)
    systematics = [
        hu.Systematic("cross section", scale={"top": 0.2}),
        hu.Systematic("transfer", background={"signal": {"top": 1.05 * TOP[:2]}}),
    ]
    unfolder = build_sideband_unfolder(method, free_rates="top", systematics=systematics)
    sources = unfolder.unfold(data).uncertainties
    assert np.diag(sources["cross section"]).max() < 1
    assert_allclose(np.diag(sources["transfer"]) ** 0.5, 0.05 * 1.3 * 2000 / 0.8, rtol=0.04)


@pytest.mark.parametrize("fake_model", ["share", "bin", "subtract"])
@pytest.mark.parametrize("layout", ["bin", "channel"])
def test_fakes_in_the_control_region(fake_model, layout):
    """The data have twice the simulated signal, and so twice its fakes."""
    counts, fakes = MATRIX * TRUTH / 2, np.array([600.0, 300, 1000])
    data = 2 * (counts.sum(1) + fakes) + 1.3 * TOP
    response, background = hu.Response(counts, truth=TRUTH / 2, fakes=fakes), {"top": TOP}
    if layout == "channel":
        response = {
            "signal": hu.Response(counts[:2], truth=TRUTH / 2, fakes=fakes[:2]),
            "sideband": hu.Response.empty([0, 1], [0, 1, 2]).fill([0.5] * 1000, [-1] * 1000),
        }
        background = {name: {"top": values} for name, values in split_regions(TOP).items()}
        data = split_regions(data)
    # A free yield of fakes needs a background that is constrained otherwise.
    options = {"free_rates": ["top"]}
    if fake_model == "bin":
        options, data = {}, split_regions(2 * (counts.sum(1) + fakes) + TOP)
        data = data if layout == "channel" else np.concatenate(list(data.values()))
    if (fake_model, layout) == ("bin", "channel"):
        response["signal"] = hu.Response(counts[:2], truth=TRUTH / 2)
        data["signal"] -= 2 * fakes[:2]
    unfolder = hu.Unfolder(
        response, "profile", background=background, fake_model=fake_model, **options
    )
    result = unfolder.unfold(data)
    assert_allclose(result.values, TRUTH, rtol=0.003)
    assert result.diagnostics["chi2"] < 0.01


def test_bin_without_simulated_signal_pulls_no_systematic():
    """A simulation of 1% of the data cannot exclude 40 signal events in the last bin."""
    response = hu.Response([[70, 5], [10, 35], [0, 0]], truth=[100, 50])
    systematics = [hu.Systematic("rate", scale={"top": 0.5})]
    unfolder = hu.Unfolder(
        response, "profile", background={"top": [99.5, 49.5, 4.5]}, systematics=systematics
    )
    result = unfolder.unfold([7600, 4550, 45])
    assert abs(result.pulls["rate"][0]) < 0.2 and result.diagnostics["chi2"] < 1


@pytest.mark.parametrize("count", [3, 30])
def test_posterior_of_a_rate_is_a_gamma_distribution(count):
    unfolder = build_sideband_unfolder("fbu", top=TOP / 1000, free_rates=["top"])
    value, error = unfolder.unfold({"signal": [7500, 4500], "sideband": [count]}).rates["top"]
    assert abs(value - (count + 1) / 10) < 0.1 * error
    assert error == pytest.approx(np.sqrt(count + 1) / 10, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["profile", "ibu"])
def test_free_rate_coverage_with_few_events(rng, method):
    truth, top = np.array([300.0, 150, 200, 60]), np.array([50.5, 40, 30, 20, 12, 8])
    matrix = np.pad(build_matrix(4, 4, 0.4), [(0, 2), (0, 0)])
    response = hu.Response.from_matrix(matrix, truth=np.array([300.0, 200, 130, 80]))
    unfolder = build_unfolder(response, method, background={"top": top}, free_rates=["top"])
    datasets = rng.poisson(matrix @ truth + 1.5 * top, (100, 6))
    results = list(map(unfolder.unfold, datasets))
    values, errors = stack_bins(results)
    rates, rate_errors = np.transpose([result.rates["top"] for result in results])
    for pulls in ((values - truth) / errors, (rates - 1.5) / rate_errors):
        assert abs(pulls.mean()) < 0.35 and 0.75 < pulls.std() < 1.25


@pytest.mark.parametrize("method", ["profile", "fbu", "ibu"])
def test_rates_survive_batches_and_files(method, tmp_path):
    unfolder = build_sideband_unfolder(method, free_rates=["top"])
    datasets = np.round(MATRIX @ TRUTH + np.outer([0.5, 2], TOP))
    result = unfolder.unfold(split_regions(datasets[1]))
    batch = unfolder.unfold_many(split_regions(datasets))
    assert_allclose([batch.values[1], batch.errors[1]], [result.values, result.errors])
    hu.save(unfolder, tmp_path / "unfolder.root")
    for restored in (hu.load(tmp_path / "unfolder.root"), pickle.loads(pickle.dumps(unfolder))):
        assert restored.unfold(split_regions(datasets[1])).rates == result.rates
    hu.save(result, tmp_path / "result.root")
    for restored in (hu.load(tmp_path / "result.root"), pickle.loads(pickle.dumps(result))):
        assert restored.normalized().rates == result.rates
    hu.write_json(result, tmp_path / "result.json")
    document = json.loads((tmp_path / "result.json").read_text())
    assert document["rates"] == {"top": list(result.rates["top"])}


@pytest.mark.parametrize("name", ["closure", "refolding", "bottom_line", "stress", "compare"])
def test_studies_use_the_fitted_rate(rng, name):
    """The nominal background exceeds the data."""
    response = hu.Response(10 * MATRIX[:2] * TRUTH, truth=10 * TRUTH)
    background = {name: {"top": values} for name, values in split_regions(20 * TOP).items()}
    unfolder = hu.Unfolder(
        {"signal": response, "sideband": None}, "profile", background=background, free_rates=["top"]
    )
    data = split_regions(rng.poisson(MATRIX @ TRUTH + TOP))
    assert getattr(hu.studies, name)(unfolder, data).passed is not False


def test_control_region_takes_the_bins_of_its_background():
    axes = hist.axis.Variable([0, 1, 5], name="mass"), hist.axis.Regular(2, 0, 1, name="score")
    top = hist.Hist(*axes, data=np.full((2, 2), 100))
    responses = {"signal": hu.Response.from_matrix(MATRIX[:2], truth=TRUTH), "sideband": None}
    unfolder = hu.Unfolder(
        responses, "profile", background={"sideband": top}, free_rates=["background"]
    )
    data = hist.Hist(hist.axis.Regular(5, 0, 5, name="mass"), axes[1])
    data[...] = np.array([[200, 200], *[[50, 50]] * 4])
    result = unfolder.unfold({"signal": [7500, 4500], "sideband": data})
    assert result.rates["background"][0] == pytest.approx(2)
    assert list(unfolder.response) == ["signal"] and "background rate" in result.uncertainties


def test_classical_methods_drop_no_control_region_silently():
    systematics = [hu.Systematic("rate", scale={"top": 0.5})]
    with pytest.raises(hu.InputError, match=r"'sideband' is a control region.*free_rates"):
        build_sideband_unfolder("ibu", systematics=systematics)
    response = hu.Response.from_matrix(MATRIX, truth=TRUTH)
    with pytest.warns(hu.UnfoldingWarning, match=r"control region.*'rate'"):
        hu.Unfolder(response, "ibu", background={"top": TOP}, systematics=systematics)
    unfolder = build_sideband_unfolder("profile", systematics=systematics)
    assert hu.studies.compare(unfolder, split_regions(MATRIX @ TRUTH + TOP)).passed


@pytest.mark.parametrize("method", ["profile", "fbu", "ibu"])
@pytest.mark.parametrize(
    ("backgrounds", "message"),
    [
        ({"top": TOP * [1, 1, 0]}, "'top': the signal can take its shape"),
        ({"top": TOP, "w": TOP / 3}, r"\['top', 'w'\]: their shapes"),
        ({"top": TOP, "w": TOP * [1, 0.5, 1]}, r"\['top', 'w'\]: their shapes"),
        ({"top": TOP * [1, 1, 1e-7]}, "'top': its error is"),
    ],
)
def test_undetermined_rates_are_refused(method, backgrounds, message):
    response = hu.Response.from_matrix(MATRIX, truth=TRUTH)
    unfolder = hu.Unfolder(response, method, background=backgrounds, free_rates=list(backgrounds))
    with pytest.raises(hu.InputError, match=f"cannot determine the free rates? {message}"):
        unfolder.unfold(np.round(MATRIX @ TRUTH + sum(backgrounds.values())))


def test_empty_control_region_is_refused():
    unfolder = build_sideband_unfolder("fbu", top=TOP / 5000, free_rates=["top"])
    with pytest.raises(hu.InputError, match="'top': its control region has no data"):
        unfolder.unfold({"signal": [7500, 4500], "sideband": [0]})


def test_scan_of_a_rate_is_the_poisson_deviance():
    unfolder = build_sideband_unfolder("profile", top=TOP / 1000, free_rates=["top"])
    result = unfolder.unfold({"signal": [7500, 4500], "sideband": [5]})
    rates, deviances = result.scan("top", [0.2, 0.5, 1.2])
    means = rates * TOP[2] / 1000
    assert_allclose(deviances, 2 * (means - 5 + 5 * np.log(5 / means)), atol=1e-3)
    contour_rates = result.contour("top", 0)[:, 0]
    assert 0 < contour_rates.min() < 0.3 and 0.8 < contour_rates.max() < 1


def test_invalid_arguments():
    for free_rates, message in [(["tip"], "top"), (["top"] * 2, "twice"), (3, "list of")]:
        with pytest.raises(hu.InputError, match=message):
            build_sideband_unfolder("profile", free_rates=free_rates)
    with pytest.raises(hu.InputError, match=r"'sideband' has no response.*but it has none"):
        hu.Unfolder({"signal": hu.Response.from_matrix(MATRIX), "sideband": None})
    with pytest.raises(hu.InputError, match=r"must be a hu\.Response"):
        hu.Unfolder({"sideband": None}, background={"sideband": TOP})
