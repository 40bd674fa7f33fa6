import json

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.methods.profile import Profile
from hepunfold.problem.free_rates import RateParameterization
from tests.cases.coverage import build_histogram, build_migration_matrix, build_response
from tests.cases.profile import fit_with_pyhf

pyhf = pytest.importorskip("pyhf")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TRUTH = np.array([900.0, 600, 300, 120, 40])
STRENGTH_NAMES = [f"mu_{index}" for index in range(TRUTH.size)]


def build_matrix(resolution, measured_bin_count=7):
    """Return a migration matrix whose ten truth bins are merged in pairs."""
    matrix = build_migration_matrix(resolution, measured_bin_count=measured_bin_count)
    return (matrix[:, ::2] + matrix[:, 1::2]) / 2


def build_analysis(name):
    """Return an unfolder and its data."""
    rng, matrix = np.random.default_rng(2), build_matrix(0.7)
    signal, background_values = matrix @ TRUTH, np.linspace(60, 10, 7)
    response = build_response(matrix, TRUTH, weight=0.5, fakes=0.2 * signal)
    background = build_histogram(background_values, 0.7)
    varied_responses = tuple(build_response(build_matrix(sigma), TRUTH) for sigma in (0.9, 0.6))
    systematics = [
        hu.Systematic("lumi", scale=0.04),
        hu.Systematic("smear", response=varied_responses, constrain=True),
        hu.Systematic(
            "shape", background=background_values * np.linspace(0.8, 1.1, 7), constrain=True
        ),
    ]
    data = rng.poisson(1.2 * signal + background_values).astype(float)

    if name == "channels":
        muon_matrix = build_matrix(0.4, measured_bin_count=5)
        unfolder = hu.Unfolder(
            {"e": response, "mu": build_response(muon_matrix, TRUTH, weight=0.0)},
            "profile",
            background={"e": background},
            systematics={"e": systematics, "mu": systematics[:1]},
        )
        return unfolder, {"e": data, "mu": rng.poisson(muon_matrix @ TRUTH)}
    if name.startswith("control region"):
        muon_matrix, sideband = build_matrix(0.4, measured_bin_count=5), np.array([400.0, 90])
        unfolder = hu.Unfolder(
            {"2017": response, "2018": build_response(muon_matrix, TRUTH, 0.0), "sideband": None},
            "profile",
            background={"2017": background, "sideband": build_histogram(sideband, 0.7)},
            systematics={"2017": systematics},
            free_rates=["background"],
            luminosity={"2017": 40, "2018": 80},
            fake_model="subtract" if "subtract" in name else "share",
        )
        muon_data = rng.poisson(2 * muon_matrix @ TRUTH)
        return unfolder, {"2017": data, "2018": muon_data, "sideband": rng.poisson(1.3 * sideband)}
    if name == "unfitted":
        systematics[1] = hu.Systematic("smear", response=varied_responses, constrain=False)
    if name == "matrix only":
        return hu.Unfolder(hu.Response.from_matrix(matrix), "profile"), rng.poisson(signal)
    if name == "weighted":
        data = build_histogram(data, np.linspace(0.5, 2, 7))
    fake_model = name if name in ("bin", "subtract") else "share"
    unfolder = hu.Unfolder(
        response, "profile", background=background, systematics=systematics, fake_model=fake_model
    )
    return unfolder, data


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("share", marks=pytest.mark.slow),
        "matrix only",
        pytest.param("control region", marks=pytest.mark.slow),
    ],
)
def test_pyhf_reproduces_fit_and_intervals(name, tmp_path):
    unfolder, data = build_analysis(name)
    result = unfolder.unfold(data)

    unit_by_name = hu.write_histfactory(unfolder, data, tmp_path / "workspace.json")

    workspace = pyhf.Workspace(json.loads((tmp_path / "workspace.json").read_text()))
    minuit = fit_with_pyhf(workspace, workspace.model(), tolerance=0.01)
    pyhf_values = [minuit.values[strength] * unit_by_name[strength] for strength in STRENGTH_NAMES]
    assert np.abs((pyhf_values - result.values) / result.errors).max() < 0.02
    for background, (rate, error) in result.rates.items():
        assert minuit.values[f"rate_{background}"] == pytest.approx(rate, abs=0.02 * error)
    for systematic, (pull, _) in result.pulls.items():
        exported_name = "alpha_lumi" if systematic == "lumi" else systematic
        assert minuit.values[exported_name] == pytest.approx(pull, abs=0.02)

    # MINOS can fail at a bound, so this evaluates pyhf's profile at the limits of the intervals.
    min_cost, best_values = minuit.fval, np.array(minuit.values)
    for index in (0, TRUTH.size - 1):
        strength = STRENGTH_NAMES[index]
        for limit in np.array(result.interval())[:, index]:
            minuit.values, minuit.fixed = best_values, False
            minuit.fixto(strength, limit / unit_by_name[strength])
            deviance = minuit.migrad().fval - min_cost
            if limit > 0:
                assert deviance == pytest.approx(1, abs=0.005)
            else:
                assert 0 < deviance < 1


@pytest.mark.parametrize(
    "name",
    [
        "share",
        "bin",
        "subtract",
        "weighted",
        "channels",
        "unfitted",
        "control region",
        "control region, subtract",
    ],
)
def test_pyhf_log_likelihood_equals_model_at_random_points(name, tmp_path, rng):
    unfolder, data = build_analysis(name)
    dataset = unfolder.read(data)
    problem = unfolder.get_problem(dataset)
    if problem.free_rates:
        rates = RateParameterization.from_prefit(problem, dataset)
        problem = rates.build_problem()
    fit, _ = Profile(problem=problem, seed=0).maximize_likelihood(dataset)
    parameters = fit.posterior.parameters
    evaluation = fit.posterior.evaluate(
        fit.point
        + rng.normal(0, 0.1, (5, parameters.size)) * np.where(parameters.is_yield, fit.point, 10)
    )

    unit_by_name = hu.write_histfactory(unfolder, data, tmp_path / "workspace.json")

    workspace = pyhf.Workspace(json.loads((tmp_path / "workspace.json").read_text()))
    model, differences = workspace.model(), []
    for values, log_density in zip(
        evaluation.parameter_values, evaluation.log_density, strict=True
    ):
        value_by_name = dict(zip(parameters.names, values, strict=True))
        value_by_name["alpha_lumi"] = value_by_name["lumi"]
        value_by_name.setdefault("smear", 0.0)
        if unfolder.problem.free_rates:
            theta = value_by_name[rates.source_names[0]]
            value_by_name["rate_background"] = rates.centers[0] + rates.steps[0] * theta
        for (strength, unit), value in zip(
            unit_by_name.items(), values[parameters.yield_slice], strict=True
        ):
            value_by_name[strength] = value / unit
        point = [value_by_name[parameter] for parameter in model.config.par_order]
        differences.append(model.logpdf(point, workspace.data(model))[0] - log_density)
    assert np.ptp(differences) < 1e-3
    is_fixed_by_name = dict(
        zip(model.config.par_order, model.config.suggested_fixed(), strict=True)
    )
    assert is_fixed_by_name["smear"] == (name == "unfitted")


def test_extreme_variation_raises_input_error():
    systematics = [hu.Systematic("cut", response=(np.diag([0.9, 0.1]), np.diag([0.009, 0.1])))]
    unfolder = hu.Unfolder(
        hu.Response.from_matrix(np.diag([0.09, 0.1])), "profile", systematics=systematics
    )

    with pytest.raises(hu.InputError, match="interpolates"):
        hu.histfactory_workspace(unfolder, [100, 100])


def test_negative_expectation_raises_input_error():
    background = build_histogram(np.array([50.0, 25]), 25)
    unfolder = hu.Unfolder(hu.Response.from_matrix(np.eye(2)), "profile", background=background)

    with pytest.raises(hu.InputError, match="empty measured bin"):
        hu.histfactory_workspace(unfolder, [200, 0])


def test_unit_signal_strength_is_simulated_truth(tmp_path):
    unfolder, data = build_analysis("share")
    path = tmp_path / "workspace.json"

    unit_by_name = hu.write_histfactory(unfolder.replace(method="fbu"), data, path)

    assert list(unit_by_name.values()) == pytest.approx(TRUTH)
    assert json.loads(path.read_text()) == hu.histfactory_workspace(unfolder, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tau": 1e-3}, "tau"),
        ({"method": "ibu"}, "no likelihood"),
        ({"method": "fbu", "prior": "smooth"}, "prior"),
        ({"method": "fbu", "bounds": (0, 1e4)}, "bounds"),
    ],
)
def test_unsupported_option_raises_input_error_without_writing(options, message, tmp_path):
    unfolder, data = build_analysis("share")

    with pytest.raises(hu.InputError, match=message):
        hu.write_histfactory(unfolder.replace(**options), data, tmp_path / "workspace.json")
    assert not list(tmp_path.iterdir())


def test_gaussian_likelihood_raises_input_error():
    unfolder, data = build_analysis("share")

    with pytest.raises(hu.InputError, match="Poisson"):
        hu.histfactory_workspace(unfolder, data, cov=np.diag(data) + 1)
