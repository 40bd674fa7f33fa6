"""A failure to reach a file is not reported as a damaged file."""

import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import uproot

import hepunfold as hu

DAMAGED_FILE_PATTERN = "not a ROOT file|truncated|never closed|write it again"
MISSING_PACKAGE_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["aiohttp", "fsspec_xrootd", "XRootD"]))
import hepunfold as hu
for url in sys.argv[1:]:
    try:
        hu.Response(url)
    except hu.InputError as error:
        print(error)
"""


class StatusRequestHandler(BaseHTTPRequestHandler):
    """Answer a request for /<status>.root with that status, or for /0.root with no response."""

    def do_GET(self):
        if status := int(self.path.removeprefix("/").removesuffix(".root")):
            self.send_error(status)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server_address():
    with ThreadingHTTPServer(("127.0.0.1", 0), StatusRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "pattern"),
    [(404, "status 404"), (403, "status 403"), (503, "status 503"), (0, "cannot be accessed")],
)
def test_http_failure_is_named(server_address, status, pattern):
    with pytest.raises(hu.InputError, match=pattern) as raised:
        hu.Response(f"http://user:dummy-password@{server_address}/{status}.root:migration")
    assert not re.search(f"{DAMAGED_FILE_PATTERN}|dummy-password", str(raised.value))


def test_missing_extra_is_named(server_address):
    urls = [f"{scheme}://{server_address}/404.root:migration" for scheme in ("http", "root")]
    command = [sys.executable, "-c", MISSING_PACKAGE_SCRIPT, *urls]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"pip install 'hepunfold\[(\w+)]'", output) == ["http", "xrootd"]
    assert not re.search(DAMAGED_FILE_PATTERN, output)


@pytest.mark.parametrize("name", ["matrix.csv", "matrix.json"])
def test_url_of_other_format_is_refused(server_address, name):
    with pytest.raises(hu.InputError, match="Only ROOT files"):
        hu.Response(f"http://{server_address}/{name}")


def test_memory_error_is_named(analysis_inputs, run_command, monkeypatch):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr(uproot.reading.ReadOnlyKey, "get", raise_memory_error)
    outcome = run_command("unfold --response in.root:migration --data in.root:data --method ibu")
    assert outcome.exit_code == 1
    assert "Out of memory" in outcome.stderr
