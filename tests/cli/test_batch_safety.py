"""Reruns and merges lose nothing and count nothing twice, and outputs can be published."""

# ruff: noqa: F811
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import uproot

import hepunfold as hu
from tests.fixtures import run_command  # noqa: F401  # overrides that of conftest.py


class RangeRequestHandler(BaseHTTPRequestHandler):
    """Serve server.content at every path, with support for one byte range."""

    def do_GET(self):
        content = self.server.content
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        body = content[int(first) : int(last) + 1 if last else None]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server_address(analysis_inputs):
    """Serve in.root on the loopback interface and return `host:port`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.content = Path("in.root").read_bytes()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("duplicate", ["copy.root", "link.root", "sum.root"])
def test_merge_refuses_duplicate_input(run_command, assert_refused, duplicate):
    """An input is not added to its identical copy, its hard link or a sum that contains it."""
    for index in range(2):
        response = hu.Response([[80 + index, 20], [20, 80]], truth=[125, 125])
        hu.save(response, f"job{index}.root")
    assert run_command("merge job0.root job1.root -o sum.root").exit_code == 0
    shutil.copy("job0.root", "copy.root")
    os.link("job0.root", "link.root")
    outcome = run_command(f"merge job0.root job1.root {duplicate} -o total.root")
    assert_refused(outcome, "twice|duplicate|identical|same|already")


def test_merge_refuses_sums_that_share_a_job(run_command, assert_refused):
    for index in range(4):
        hu.save(hu.Response([[80 + index, 20], [20, 80]]), f"job{index}.root")
    for arguments in ("job0 job1 -o a", "job1 job2 -o b", "a job3 -o nested"):
        words = [word if word == "-o" else f"{word}.root" for word in arguments.split()]
        assert run_command(f"merge {' '.join(words)}").exit_code == 0
    assert_refused(run_command("merge nested.root b.root -o total.root"), "counted twice")
    assert run_command("merge nested.root job2.root -o total.root").exit_code == 0


def test_merge_refuses_resubmitted_job_unless_allowed(run_command, assert_refused):
    for name in ("job", "retry"):
        hu.save(hu.Response([[80, 20], [20, 80]]), f"{name}.root")
    assert_refused(run_command("merge job.root retry.root -o sum.root"), "counted twice")
    assert run_command("merge job.root retry.root -o sum.root --allow-identical").exit_code == 0


def test_merge_distinguishes_small_jobs_from_copies(run_command, assert_refused):
    for index, values in enumerate([[0.5], [0.5], [], []]):
        hu.save(hu.Spectrum([0, 1, 2]).fill(values), f"job{index}.root")
    assert run_command("merge job0.root job1.root job2.root job3.root -o sum.root").exit_code == 0
    assert hu.load("sum.root").values.tolist() == [2, 0]
    shutil.copy("job0.root", "copy.root")
    assert_refused(run_command("merge job0.root copy.root -o sum.root"), "counted twice")


def list_directories(file):
    with uproot.open(file) as root_file:
        return sorted(root_file.keys(cycle=False, filter_classname="TDirectory*"))


def test_merge_rerun_deletes_stale_sum(run_command):
    response = hu.Response([[80, 20], [20, 80]])
    for path in ("old.root:ee", "old.root:mumu", "new.root:ee", "sum.root:mine"):
        hu.save(response, path)
    for name in ("old", "new"):
        assert run_command(f"merge {name}.root -o sum.root").exit_code == 0
    assert list_directories("sum.root") == ["ee", "mine"]


@pytest.mark.parametrize(
    ("output", "expected"),
    [("out.root", ["ibu", "mine", "other"]), ("out.root:a", ["a", "a/ibu", "mine", "other"])],
)
def test_rerun_deletes_only_its_stale_results(run_analysis, output, expected):
    assert run_analysis(method="[ibu, svd]", outputs=output).exit_code == 0
    assert run_analysis(outputs="out.root:other").exit_code == 0
    hu.save(hu.load(output), "out.root:mine")

    assert run_analysis(method="[svd, ibu]", outputs=output).exit_code == 0

    assert list_directories("out.root") == expected
    assert hu.load(output).method == "svd"


def test_rerun_preserves_foreign_key_in_stale_directory(run_analysis):
    assert run_analysis(method="[ibu, svd]", outputs="out.root").exit_code == 0
    with uproot.update("out.root") as file:
        file["svd/note"] = "text"
    assert run_analysis(outputs="out.root").exit_code == 0
    with uproot.open("out.root") as file:
        assert file["svd"].keys(cycle=False) == ["note"]


@pytest.mark.parametrize(
    "outputs",
    [
        "{result: 'both.root:result', csv: both.root}",
        "{csv: both.txt, json: new/../both.txt}",
        "{result: both.root, response: 'both.root:/'}",
        "{result: both.root, response: 'both.root:unfolded'}",
        "{hepdata: both, json: both/hepunfold.json}",
        "{csv: both, hepdata: both/submission}",
    ],
)
def test_overlapping_outputs_are_refused(run_analysis, assert_refused, outputs):
    assert_refused(run_analysis(outputs=outputs), "both.*same path")
    assert not list(Path().glob("both*"))


def test_output_cannot_replace_input_histogram(run_analysis, assert_refused):
    assert run_analysis(outputs="out.root:a").exit_code == 0
    outcome = run_analysis(predictions="{old: out.root:a/unfolded}", outputs="out.root:a")
    assert_refused(outcome, "one of the inputs")


def test_outputs_omit_password_and_absolute_path(run_command, server_address, working_directory):
    pytest.importorskip("aiohttp")
    password = "dummy-password"
    outcome = run_command(
        f"unfold -v --response '{working_directory}/in.root:migration' --method ibu"
        f" --data http://user:{password}@{server_address}/in.root:data --hepdata out/hepdata"
        f" --background http://user:{password}@{server_address}/in.root:qcd"
        f" -o out/a.html -o out/a.csv -o out/a.json -o '{working_directory}/out/a.root'"
    )
    assert outcome.exit_code == 0, outcome.stderr
    assert password not in outcome.output
    texts = {path.name: path.read_text("latin-1") for path in Path("out").rglob("*.*")}
    with uproot.open("out/a.root") as file:
        texts["header"] = str(file["hepunfold"])
    for private_text in (password, str(working_directory)):
        assert [name for name, text in texts.items() if private_text in text] == []
