import errno
import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from hepunfold import methods
from tests.cli.example_inputs import (
    ACCEPTANCE,
    BACKGROUND,
    DATA,
    DATA_COV,
    FAKES,
    PROBABILITIES,
    TRUTH,
    build_histogram,
)

pytestmark = pytest.mark.usefixtures("input_files")

MATRIX_FLAGS = ["--response", "mc.root:nominal/migration"]
TOTAL_FLAGS = ["--truth", "mc.root:gen", "--measured", "mc.root:reco"]
DATA_FLAGS = ["--data", "data.root:data"]
UNFOLD_COMMAND = ["unfold", *MATRIX_FLAGS, *TOTAL_FLAGS, *DATA_FLAGS]
IBU_COMMAND = [*UNFOLD_COMMAND, "--method", "ibu"]


def unfold_in_python(method="ibu", cov=None, **options):
    response = hu.Response("mc.root:nominal/migration", truth=TRUTH, fakes=FAKES)
    return hu.Unfolder(response, method, **options).unfold(DATA, cov=cov)


def assert_saved_result_close(expected, path="out.root"):
    result = hu.load(path)
    assert_allclose(result.values, expected.values, rtol=1e-10)
    assert_allclose(result.cov, expected.cov, rtol=1e-9)


def run_in_subprocess(*arguments, setup_code="", **options):
    code = f"{setup_code}\nfrom hepunfold.cli import main\nmain()"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options
    )


@pytest.mark.parametrize(
    "response_flags",
    [
        [*MATRIX_FLAGS, *TOTAL_FLAGS],
        [*MATRIX_FLAGS, "--misses", "mc.root:misses", "--fakes", "mc.root:fakes"],
        [*MATRIX_FLAGS, "--efficiency", "mc.root:efficiency", "--acceptance", "mc.root:acceptance"],
        ["--response=mc.root:transposed", "--truth-axes", "x", *TOTAL_FLAGS],
        ["--response=mc.root:transposed", "--truth-axes", "0", *TOTAL_FLAGS],
    ],
)
def test_each_response_form_gives_algebraic_solution(run_command, response_flags):
    flags = ["--background", "mc.root:nominal/bkg", "--method=INVERT", "-oout.root"]

    output = run_command("unfold", *response_flags, *DATA_FLAGS, *flags)

    expected = np.linalg.solve(PROBABILITIES, (DATA - BACKGROUND) * ACCEPTANCE)
    assert_allclose(uproot.open("out.root:unfolded").values(), expected)
    assert f" {expected[0]:.0f} " in output  # rounded to two digits of its error


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--method ibu --iterations 9", {"iterations": 9}),
        ("--prior data.root:data --method ibu", {"prior": DATA}),
        ("--method ibu --response-errors None", {"response_errors": None}),
        ("--method ibu --fake-model bin", {"fake_model": "bin"}),
        ("--method ibu --errors toys --seed 5", {"errors": "toys", "seed": 5}),
        ("--method ibu --cov data.root:cov", {"cov": DATA_COV}),
        ("--method tikhonov --tau 1e-3", {"method": "tikhonov", "tau": 1e-3}),
        ("--method invert --no-weighted", {"method": "invert", "weighted": False}),
        ("--method ibu --no-bias-uncertainty", {"bias_uncertainty": False}),
        ("--method invert --weighted false", {"method": "invert", "weighted": False}),
        ("--method fbu --bounds 900,inf", {"method": "fbu", "bounds": (900, np.inf)}),
        ("--weighted --method invert", {"method": "invert", "weighted": True}),
        (
            "--method fbu --samples 1e3 --prior flat",
            {"method": "fbu", "samples": 1000, "prior": "flat"},
        ),
    ],
)
def test_flags_match_python_options(run_command, flags, options):
    run_command(*UNFOLD_COMMAND, *flags.split(), "-o", "out.root")
    assert_saved_result_close(unfold_in_python(**options))
    assert hu.load("out.root").settings.keys() >= options.keys() - {"method", "cov"}


@pytest.mark.parametrize("truth_flags", [[], ["--truth", "mc.root:gen"]])
def test_variation_inherits_probabilities_flag(run_command, truth_flags):
    flags = ["--response", "mc.root:p", "--probabilities", "--systematic", "low=mc.root:p_low"]

    run_command("unfold", *flags, *truth_flags, *DATA_FLAGS, "--method", "invert", "-o", "out.root")

    result, expected = hu.load("out.root"), np.linalg.solve(PROBABILITIES, DATA)
    assert_allclose(result.values, expected)
    assert_allclose(np.diag(result.uncertainties["low"]), (expected / 0.95 - expected) ** 2)
    assert not result.uncertainties["response"].any()


def test_printout_is_truncated_only_with_output_file(run_command):
    hu.save(hu.Response(100 * np.eye(50)), "wide.root")
    command = ["unfold", "--response=wide.root", "--data=wide.root:simulated_truth", "--method=ibu"]
    assert "more rows" not in run_command(*command)
    assert "10 more rows" in run_command(*command, "-o", "out.root")


def test_registered_method_gets_flags(run_command, monkeypatch):
    @dataclass(kw_only=True, eq=False)
    class Damped(methods.get_method_class("ibu")):
        damping_rate: float = 0

    monkeypatch.setitem(methods.METHODS, "damped", "Damped")
    monkeypatch.setitem(sys.modules, "hepunfold.methods.damped", SimpleNamespace(Damped=Damped))

    run_command(*UNFOLD_COMMAND, "--method", "damped", "--damping-rate", "0.5", "-o", "out.root")

    assert hu.load("out.root").settings["damping_rate"] == 0.5
    assert "--damping-rate" in run_command("unfold", "--help")


def test_repeated_flags_define_backgrounds_and_systematics(run_command):
    backgrounds = {"top": "mc.root:nominal/bkg", "qcd": "mc.root:shower/bkg"}
    jes_paths = "mc.root:jesUp/migration", "mc.root:jesDown/migration"
    flags = [f"--background={name}={path}" for name, path in backgrounds.items()]
    flags += ["--systematic=lumi=2%", *(f"--systematic=jes={path}" for path in jes_paths)]

    run_command(*IBU_COMMAND, *flags, "-o", "out.root")

    systematics = [hu.Systematic("lumi", scale=0.02), hu.Systematic("jes", response=jes_paths)]
    assert_saved_result_close(unfold_in_python(background=backgrounds, systematics=systematics))


def test_saved_unfolder_keeps_its_options_unless_overridden(run_command):
    run_command(*IBU_COMMAND, "--iterations", "2", "--save-unfolder", "all.root:unfolder")
    command = ["unfold", "--unfolder", "all.root:unfolder", *DATA_FLAGS]

    run_command(*command, "-o", "all.root:result")
    run_command(*command, "--iterations=6", "-o", "out.root")

    assert_saved_result_close(unfold_in_python(iterations=2), "all.root:result")
    assert_saved_result_close(unfold_in_python(iterations=6))


def test_saved_unfolder_is_not_overwritten_while_an_input(run_command):
    run_command(*IBU_COMMAND, "--save-unfolder", "all.root:unfolder")
    flags = "--unfolder=all.root:unfolder", "--save-unfolder=all.root:/unfolder/"
    assert "one of the inputs" in run_command("unfold", *flags, *DATA_FLAGS, exit_status=2)


def test_response_flag_accepts_saved_response(run_command):
    run_command(*IBU_COMMAND, "--save-unfolder", "unfolder.root")
    hu.save(hu.load("unfolder.root").response, "response.root")
    run_command("unfold", "--response=response.root", *DATA_FLAGS, "--method=ibu", "-oout.root")
    assert_saved_result_close(unfold_in_python())


def test_every_output_records_provenance(run_command):
    output_flags = "-o", "r.root", "-o", "r.json", "-o", "r.csv", "--hepdata", "hep"

    run_command(*IBU_COMMAND, "--seed", "77", *output_flags)

    checksum = hashlib.sha256(Path("data.root").read_bytes()).hexdigest()
    header = json.loads(uproot.open("r.root")["hepunfold"])
    assert header["provenance"]["inputs"]["data.root"] == checksum
    assert header["record"]["settings"]["seed"] == 77
    for path in ("r.json", "r.csv", "hep/hepunfold.json"):
        assert checksum in Path(path).read_text()
        assert np.__version__ in Path(path).read_text()


def write_invalid_files():
    content = Path("data.root").read_bytes()
    Path("truncated.root").write_bytes(content[:-100])
    # Until a file is closed, the offset of its key list is zero in the directory header.
    key_list_offset = uproot.open("data.root").fSeekKeys.to_bytes(4)
    Path("unclosed.root").write_bytes(content.replace(key_list_offset, bytes(4)))
    with uproot.recreate("invalid.root") as file:
        file["nan"], file["empty"] = build_histogram([1, np.nan, 1]), build_histogram([0, 0, 0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data absent.root:data", "--data: There is no file 'absent.root'"),
        ("--data data.root:daat", "Did you mean 'data'"),
        ("--data data.root", "as in 'data.root:data'"),
        ("--data mc.root:note", "is a TObjString"),
        ("--data mc.root:nominal", "not a histogram"),
        ("--data mc.root:transposed", "the measured side has 3 bins"),
        ("--data truncated.root:data", "is truncated"),
        ("--data unclosed.root:data", "never closed"),
        ("--data invalid.root:nan", "content nan in bin [1, 2)"),
        ("--data invalid.root:empty", "empty"),
        ("--response mc.root:gen", "has one axis"),
        ("--response out.root", "contains a saved Result"),
        ("--unfolder out.root", "either --response or --unfolder"),
        ("--background mc.root:fakes", "counted twice"),
        ("--method ibo", "Did you mean 'ibu'"),
        ("--iterations many", "an integer"),
        ("--iterations 0.5", "an integer"),
        ("--tau 1", "--tau: Unknown option of ibu"),
        ("--seed -1", "--seed: Input should be greater"),
        ("--truht mc.root:gen", "--truth"),
        ("--systematic jes", "NAME=F:K"),
        ("--save-unfolder mc.root", "is one of the inputs"),
        ("--save-unfolder out.root", "would both be"),
        ("--save-unfolder new.root:a;1", "cannot have : or ;"),
        ("--histfactory new.json", "no likelihood"),
        ("-o figure.jpg", "Unknown output suffix '.jpg'"),
        ("--save-unfolder truncated.root", "Remove 'truncated.root' first"),
        ("--probabilities", "remove ['measured']"),
        ("--hepdata invalid.root", "not a directory"),
    ],
)
def test_invalid_flag_prints_one_error_and_changes_no_file(run_command, tmp_path, flags, message):
    write_invalid_files()
    hu.save(unfold_in_python(), "out.root")
    initial_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    output_path = "new.root" if flags == "--response out.root" else "out.root"
    response_flags = [] if flags.startswith("--response") else [*MATRIX_FLAGS, *TOTAL_FLAGS]
    command = ["unfold", *response_flags, *DATA_FLAGS, "--method", "ibu", "-o", output_path]

    output = run_command(*command, *flags.split(), exit_status=2)

    assert message in output
    assert output.count("Error: ") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == initial_contents


def test_batch_run_is_silent_and_imports_no_slow_library(tmp_path):
    print_modules_at_exit = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"

    process = run_in_subprocess(
        *IBU_COMMAND, "-o", "out.root", setup_code=print_modules_at_exit, cwd=tmp_path
    )

    assert (process.returncode, process.stderr) == (0, "")
    slow_modules = {"tensorflow", "matplotlib", "iminuit", "scipy.stats", "scipy.optimize", "tqdm"}
    assert not slow_modules.intersection(process.stdout.split())


def test_full_disk_preserves_previous_result(run_command):
    run_command(*IBU_COMMAND, "-o", "out.root")

    process = run_in_subprocess(
        *IBU_COMMAND,
        "--iterations=9",
        "-oout.root",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
    )

    assert process.returncode == 2
    assert process.stderr.startswith(f"Error: Cannot write 'out.root': {os.strerror(errno.EFBIG)}")
    assert sorted(os.listdir()) == ["data.root", "mc.root", "out.root"]
    assert_saved_result_close(unfold_in_python())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_write_preserves_previous_result(run_command, monkeypatch, signal_number):
    run_command(*IBU_COMMAND, "-o", "out.root")
    # A background test process inherits a handler that ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal_number))

    output = run_command(*IBU_COMMAND, "--iterations=9", "-oout.root", exit_status=130)

    signal.signal(signal.SIGINT, previous_handler)
    assert output.startswith("Error: Interrupted")
    assert sorted(os.listdir()) == ["data.root", "mc.root", "out.root"]
    assert_array_equal(hu.load("out.root").values, unfold_in_python().values)
