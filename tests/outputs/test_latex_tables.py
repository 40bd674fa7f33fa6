import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.outputs.latex_escape import escape_latex
from tests.cases import reports
from tests.outputs.example_results import MARKUP, unfold_jet_spectrum, unfold_with_markup


@pytest.fixture(scope="module")
def result():
    return unfold_jet_spectrum()


def write_rows(result, path, **options):
    """Write `result`, and return the cells of each row of its tables."""
    hu.write_latex(result, path, **options)
    lines = (line for line in path.read_text().splitlines() if line.endswith(r" \\"))
    return [line.removesuffix(r" \\").split(" & ") for line in lines]


def test_values_are_rounded_to_two_digits_of_total_uncertainty(tmp_path):
    response = hu.Response.from_matrix([[0.5, 0], [0, 0]], truth=[1, 1])
    unfolder = hu.Unfolder(response, "invert", systematics=[hu.Systematic("a_b", scale=0.01)])
    result = unfolder.unfold([10_017, 0]).cross_section(1e12)
    rows = write_rows(result, tmp_path / "table.tex")
    power = r"\times 10^{-8}$"
    assert rows[2] == ["0", f"$2.003{power}", *[rf"$\pm 0.020{power}"] * 2, rf"$\pm 0.028{power}"]
    assert rows[3] == ["1", "--", "--", "--", "--"]
    assert rows[-3:] == [
        ["Data statistics", "$1.0$", "--"],
        [r"a\_b", "$1.0$", "--"],
        ["Total", "$1.4$", "--"],
    ]


def test_total_is_asymmetric_interval(tmp_path):
    result = hu.Unfolder(hu.Response.from_matrix([[1.0]]), "profile").unfold([3])
    # The profile-likelihood interval for three counts is 1.58 to 5.08.
    assert write_rows(result, tmp_path / "table.tex")[2][-1] == "${}^{+2.1}_{-1.4}$"


@pytest.mark.parametrize(
    ("options", "name"),
    [({}, "Jets"), ({"grouped": False}, "resolution"), ({"most": 0}, "2 others")],
)
def test_breakdown_adds_up_to_total(result, tmp_path, options, name):
    rows = write_rows(result, tmp_path / "table.tex", **options)[2 + result.binning.size + 2 :]
    assert name in [row[0] for row in rows]
    *components, total = ([float(cell.strip("$<")) for cell in row[1:]] for row in rows)
    assert total == pytest.approx(100 * result.errors / result.values, rel=0.05)
    assert np.linalg.norm(components, axis=0) == pytest.approx(total, rel=0.06)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("top & W_jets 5% #1", r"top \& W\_jets 5\% \#1"),
        (r"$t\bar t$ |#eta| < 2", r"$t\bar{t}$ $|$\#eta$|$ $<$ 2"),
        ("|#eta| p_{T}", r"$|\eta |$ $p_{T}$"),
        (r"$p_\text{T}^2$", r"$p_{\mathrm{T}}^{2}$"),
        ("$5 or $6", r"\$5 or \$6"),
        (r"\input{secret}", r"\textbackslash{}input\{secret\}"),
        (r"$\input{x}$", r"\$\textbackslash{}input\{x\}\$"),
        ("$^^5c$", r"\$\textasciicircum{}\textasciicircum{}5c\$"),
        ("[a]--é μ", r"{[}a{]}-{}-\'{e} $\mu$"),
    ],
)
def test_labels_are_escaped_except_for_formulas(label, expected):
    assert escape_latex(label) == expected


def generate_labels(count):
    rng = np.random.default_rng(0)
    commands = "frac sqrt bar text left right rm eta not mathrm sum log , $ par"
    tokens = [
        *"$$$#_^{}\\%&~'x1 [é≤😀",
        *(f"\\{name} " for name in commands.split()),
        "#eta",
        "#frac",
    ]
    labels = ["".join(rng.choice(tokens, rng.integers(1, 7))) for _ in range(count)]
    return labels + [f"${label}$" for label in labels]


def test_pdflatex_compiles_tables_without_packages(result, tmp_path):
    if not (pdflatex := shutil.which("pdflatex")):
        pytest.skip("pdflatex is not on PATH")
    response = reports.simulate_2d_response(1, 20_000, binning=reports.build_irregular_binning())
    results = {
        MARKUP: unfold_with_markup(),
        "sliced": hu.Unfolder(response, "ibu").unfold(response.simulation.measured).density(),
        **{str(index): replace(result) for index in range(30)},  # more floats than LaTeX can hold
    }
    hu.write_latex(results, tmp_path / "tables_1.tex", title="100% of p_{T}")
    labels = "\n\n".join(map(escape_latex, generate_labels(1500)))
    (tmp_path / "note.tex").write_text(
        "\\documentclass{article}\\begin{document}\\input{tables_1}\n"
        + labels
        + "\n\\end{document}"
    )

    process = subprocess.run(
        [pdflatex, "-halt-on-error", "-no-shell-escape", "-draftmode", "note.tex"],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=120,
    )

    assert process.returncode == 0, process.stdout[-1000:]
    assert not re.search("multiply defined|Float too large", process.stdout)
