"""Conversion of labels between TLatex and LaTeX."""

import numpy as np
import pytest

from hepunfold.latex import convert_latex_to_tlatex, convert_tlatex_to_latex


@pytest.mark.parametrize(
    ("tlatex", "expected"),
    [
        ("Jet p_{T}^{#mu}", r"Jet $p_{T}^{\mu}$"),
        ("#DeltaR of 5%", r"$\Delta R$ of 5%"),
        ("GeV/#it{c}^{2}", r"$\mathrm{GeV}/\mathit{c}^{2}$"),
        ("d#sigma/dp_{T}", r"$d\sigma/dp_{T}$"),
        ("#LTN_{a b}#GT", r"$\langle N_{a\ b}\rangle$"),
        ("Z#rightarrowe#nu", r"$Z\rightarrow e\nu$"),
        ("#left| y #right|", r"$\left|\ y\ \right|$"),
        ("#font[12]{l}_{1}", "${l}_{1}$"),
        (r"\eta", r"$\eta$"),
        *[
            (text, text)
            for text in ("jet_pt", "# of jets", "#total", "#items", "$p_{T}$", "p_{T", "")
        ],
    ],
)
def test_convert_tlatex_to_latex(tlatex, expected):
    assert convert_tlatex_to_latex(tlatex) == expected


@pytest.mark.parametrize(
    ("latex", "expected"),
    [
        (r"Jet $p_T^\mu$ [GeV]", "Jet p_{T}^{#mu} [GeV]"),
        (r"$p_\mathrm{T}^{\text{lead jet}}$", "p_{T}^{lead jet}"),
        (r"$p_{\rm T}$ [GeV$^{-1}$]", "p_{T} [GeV^{-1}]"),
        (
            r"$\frac{1}{\sigma}\,\frac{d\sigma}{dm_{t\bar t}}$",
            "#frac{1}{#sigma} #frac{d#sigma}{dm_{t#bar{t}}}",
        ),
        (r"$\left|\Delta \phi\right|$", "|#Delta#phi|"),
        (r"$\log_{10} x$, $Z\to\ell\ell$", "log_{10} x, Z#rightarrow#it{l}#it{l}"),
        (r"$\sqrt{s}=$13 TeV", "#sqrt{s}=13 TeV"),
        ("\N{GREEK CAPITAL LETTER LAMDA} [\N{MICRO SIGN}m]", "#Lambda [#mum]"),
        *[(text, text) for text in ("jet_pt", "p_{T}^{#mu}", "$5 or $6", "")],
    ],
)
def test_convert_latex_to_tlatex(latex, expected):
    assert convert_latex_to_tlatex(latex) == expected


def test_random_labels_convert_without_error():
    rng = np.random.default_rng(0)
    tokens = [*"$$#_^{}\\% x", "eta", "frac", "\\frac", "\\mathrm", "left"]
    for _ in range(2000):
        label = "".join(rng.choice(tokens, rng.integers(1, 10)))
        convert_latex_to_tlatex(label)
        converted = convert_tlatex_to_latex(label)
        assert convert_tlatex_to_latex(converted) == converted
