import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
from matplotlib.figure import Figure

import hepunfold as hu
from hepunfold import studies
from tests.cases.reports import (
    FINE_PT_AXIS,
    build_irregular_binning,
    build_systematics,
    simulate_2d_response,
    simulate_data,
    simulate_response,
    zero_bin_efficiency,
)

VERDICT_STUDIES = [studies.closure, studies.refolding, studies.bottom_line, studies.stress]
ALL_STUDIES = [*VERDICT_STUDIES, studies.non_closure, studies.prior_dependence, studies.scan]
RESPONSE = simulate_response(1)
DATA = simulate_data(2, slope=35)
TWO_BIN_MATRIX = np.array([[0.8, 0.2], [0.2, 0.8]])


@pytest.mark.slow
def test_studies_pass_with_npu():
    unfolder = hu.Unfolder(RESPONSE, "npu", samples=3000)
    for study in ALL_STUDIES:
        assert study(unfolder, DATA).passed is not False


def test_importing_studies_does_not_import_matplotlib():
    code = "import sys, hepunfold.studies; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    "create_executor",
    [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=get_context("spawn"))],
)
def test_results_do_not_depend_on_executor(create_executor):
    unfolder = hu.Unfolder(RESPONSE, "ibu", systematics=build_systematics())
    study_functions = (
        studies.scan,
        studies.prior_dependence,
        partial(studies.compare, methods=["invert"]),
    )
    with create_executor(2) as executor:
        for study in study_functions:
            expected_columns = study(unfolder, DATA).table.columns
            parallel_study = study(unfolder.replace(executor=executor), DATA, executor=executor)
            np.testing.assert_equal(parallel_study.table.columns, expected_columns)


def generate_edge_cases():
    background = np.full(24, 40.0)
    channels = {
        "e": simulate_response(1, 50_000),
        "mu": 3 * simulate_response(3, 50_000, measured=FINE_PT_AXIS),
    }
    data = {
        "e": simulate_data(2).values(),
        "mu": simulate_data(4, measured=FINE_PT_AXIS).values() + background,
    }
    yield "channels", channels, data, {"background": {"mu": background}}
    yield (
        "weights",
        simulate_response(1, weighted=True),
        simulate_data(2, weighted=True),
        {"errors": None},
    )
    binning = build_irregular_binning()
    data = simulate_2d_response(2, 30_000, binning=binning).simulation.measured
    yield "irregular", simulate_2d_response(1, 80_000, binning=binning), data, {}
    response = zero_bin_efficiency(simulate_response(1, flow=True))
    yield (
        "zero efficiency",
        response,
        np.round(response.simulation.measured / 5),
        {"fake_model": "subtract"},
    )
    systematics = [hu.Systematic("scale", data=DATA.values() * 1.01), *build_systematics()]
    yield "systematics", RESPONSE, DATA, {"systematics": systematics, "stop": "chi2"}
    yield (
        "probabilities only",
        hu.Response.from_matrix(TWO_BIN_MATRIX),
        [900, 1000],
        {"iterations": 20},
    )
    yield "one bin", hu.Response.from_matrix([[0.5]], truth=[100]), [400], {}


@pytest.mark.parametrize("case", list(generate_edge_cases()), ids=lambda case: case[0])
def test_studies_pass_on_edge_cases(case):
    _, response, data, options = case
    unfolder = hu.Unfolder(response, "ibu", **options)
    if "stop" in options:
        unfolder = unfolder.replace(tolerance=0.01)
    for study in [*ALL_STUDIES, partial(studies.compare, methods=["invert"])]:
        outcome = study(unfolder, data)
        assert outcome.passed is not False, outcome
        assert "nan" not in outcome.summary
        assert outcome.summary in str(pickle.loads(pickle.dumps(outcome)))
        assert outcome.plot(Figure()).artists


@pytest.mark.parametrize("study", ALL_STUDIES)
def test_verdict_is_invariant_under_units_and_diagonal_covariance(study):
    nominal = study(hu.Unfolder(RESPONSE, "ibu"), DATA)
    rescaled = study(hu.Unfolder(RESPONSE * 1e-38, "ibu"), DATA * 1e-38)
    assert rescaled.summary == nominal.summary
    with_cov = study(hu.Unfolder(RESPONSE, "ibu"), DATA, cov=np.diag(DATA.variances()))
    assert with_cov.passed == nominal.passed


@pytest.mark.parametrize(
    ("study", "options", "message"),
    [
        (studies.closure, {"level": 5}, "level must be"),
        (
            studies.closure,
            {"sample": simulate_response(1, 100, measured=FINE_PT_AXIS)},
            "must have the bins",
        ),
        (studies.closure, {"sample": DATA}, "must be a Response"),
        (studies.stress, {"shapes": {"short": [1, 2]}}, "truth side has"),
        (studies.stress, {"shapes": lambda pt: -pt}, "positive in total"),
        (studies.scan, {"values": [4]}, "two or more"),
        (studies.scan, {"option": "iteration", "values": [1, 2]}, "Did you mean 'iterations'"),
        (studies.compare, {"methods": ["ibu"]}, "other than ibu"),
    ],
)
def test_invalid_option_raises_input_error(study, options, message):
    with pytest.raises(hu.InputError, match=message):
        study(hu.Unfolder(RESPONSE, "ibu"), DATA, **options)


def test_verdicts_on_published_inputs(find_external_file):
    directory = f"{find_external_file('trexfitter_ttbar_inputs.root')}:nominal/"
    prefix = f"{directory}leadingTop_pt_"
    response = hu.Response(
        f"{prefix}migration", truth=f"{prefix}signal_truth", acceptance=f"{directory}acceptance"
    )
    unfolder = hu.Unfolder(response, "ibu", background=f"{prefix}bkg_Multijet")
    assert all(study(unfolder, f"{prefix}data").passed for study in VERDICT_STUDIES)
    # This spectrum is much harder than its simulation, and four iterations do not converge.
    jets_path = find_external_file("alice_jetpt_roounfold_flat_layout.root")
    unfolder = hu.Unfolder(hu.Response(f"{jets_path}:smeared_true"), "ibu")
    assert not studies.refolding(unfolder, f"{jets_path}:raw").passed
    assert studies.refolding(unfolder.replace(method="fbu"), f"{jets_path}:raw").passed
