import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import hepunfold as hu
from tests.outputs.example_results import (
    MARKUP,
    MARKUP_DATA,
    build_markup_unfolder,
    unfold_with_markup,
)

pytestmark = pytest.mark.filterwarnings("ignore:Glyph")  # the font lacks the emoji in MARKUP

# The report's content security policy forbids scripts, so an enclosing page inspects it.
FRAME_HTML = """<iframe src="report.html" width="1200" height="900" onload="
const page = this.contentDocument;
const decodedImages = [...page.images].filter(image => image.naturalWidth);
const verdicts = [...page.querySelectorAll('#verdicts .verdict')]
    .filter(verdict => verdict.getBoundingClientRect().bottom < 900)
    .map(verdict => verdict.textContent);
document.title = [decodedImages.length, page.images.length, page.scripts.length, ...verdicts];
"></iframe>"""
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",
    "--dump-dom",
]


class ParsedPage(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.urls, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    """A report whose three studies have the verdicts not tested, failed and info."""
    unfolder = build_markup_unfolder()
    shapes = {"raised": [1.4, 1, 1]}  # makes the bin labeled MARKUP the one with the largest bias
    studies = {
        MARKUP: hu.studies.refolding(unfolder, MARKUP_DATA),
        "Stress": hu.studies.stress(
            unfolder.replace(iterations=1), [1e6] * 3, shapes=shapes, tolerance=0.1
        ),
        "Scan": hu.studies.scan(unfolder.replace(method="invert"), MARKUP_DATA),
    }
    path = tmp_path_factory.mktemp("report") / "report.html"
    hu.write_report(
        unfold_with_markup(),
        path,
        studies=studies,
        unfolder=unfolder,
        data=MARKUP_DATA,
        experiment=MARKUP,
        predictions={MARKUP: [800] * 3},
        title=MARKUP,
    )
    return path


def test_report_has_no_script_or_external_resource(report_path):
    page = ParsedPage(report_path.read_text(encoding="utf-8"))
    assert "script" not in page.tags
    assert all(url.startswith(("data:", "#")) for url in page.urls)


def test_report_starts_with_verdicts_and_records_versions(report_path):
    page = ParsedPage(report_path.read_text(encoding="utf-8"))
    text_before_result = page.text[: page.text.index("Result: ibu\n")]
    assert "1 of 1 checks failed. 1 not tested." in text_before_result
    assert "No second simulation" in text_before_result
    assert text_before_result.count(MARKUP) == 4  # the title, the heading, a study and a bin
    assert f'"hepunfold": "{hu.__version__}"' in page.text


def test_report_rounds_numbers_to_significant_digits(report_path):
    cells = re.findall(r"<td>-?(\d+\.\d+)</td>", report_path.read_text(encoding="utf-8"))
    assert max(len(cell.replace(".", "").lstrip("0")) for cell in cells) == 3


def test_chromium_renders_images_and_verdicts(report_path, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    frame_path = report_path.with_name("frame.html")
    frame_path.write_text(FRAME_HTML)
    command = [chromium, *CHROMIUM_FLAGS, f"--user-data-dir={tmp_path}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium does not start as root without it

    process = subprocess.run(
        [*command, frame_path.as_uri()], capture_output=True, text=True, timeout=120
    )

    titles = re.findall("<title>(.*)</title>", process.stdout)
    assert titles == ["10,10,0,not tested,failed,info"], process.stderr
