"""Conversion of titles to strings that matplotlib can render."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from hepunfold.plot.labels import format_label


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("jet_pt [GeV]", "jet_pt [GeV]"),
        (r"$p_T$ [GeV]", r"$p_T$ [GeV]"),
        ("|#eta|", r"$|\eta|$"),
        ("#DeltaR_{jj} 5%", r"$\Delta R_{\mathrm{jj}}$ 5%"),
        ("$5 or $6", r"\$5 or \$6"),
        (r"$\frac{$", r"\$\frac{\$"),
        ("#nonsense_{", "#nonsense_{"),
        ("a\x00b", "a b"),
    ],
)
def test_format_label_converts_formulas_and_escapes_other_strings(title, expected):
    assert format_label(title) == expected


def test_random_titles_render_without_error():
    rng, figure, stream = np.random.default_rng(0), Figure(), io.BytesIO()
    tokens = [*"$#_^{}\\% x", "eta", "frac", "\\$", "{" * 60]
    for _ in range(150):
        figure.text(0, 0, format_label("".join(rng.choice(tokens, rng.integers(1, 8)))))
    figure.savefig(stream, format="png", dpi=30)
    assert stream.getvalue().startswith(b"\x89PNG")
