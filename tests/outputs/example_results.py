"""Results for the tests of the writers."""

from dataclasses import replace

import hist
import numpy as np

import hepunfold as hu
from tests.cases import reports

# Has a special meaning in spreadsheets, CSV, HTML, Jinja, YAML and TeX.
MARKUP = '=1+1, "</pre><script>document.title=1</script>" {{ 7*7 }}: #é😀\n- $\\x{'
MARKUP_DATA = [900] * 3


def unfold_jet_spectrum():
    """Return a result with systematics, the seed 5 and an input checksum in its settings."""
    unfolder = hu.Unfolder(
        reports.simulate_response(1), "ibu", systematics=reports.build_systematics(), seed=5
    )
    result = unfolder.unfold(reports.simulate_data(2, slope=35))
    return replace(result, settings={**result.settings, "inputs": {"a.root": "abc123"}})


def build_markup_unfolder():
    """Return an unfolder with `MARKUP` as a category, an axis label and a systematic's name."""
    axes = [hist.axis.StrCategory([MARKUP, "1-2", "no"], label=MARKUP) for _ in range(2)]
    response = hu.Response(hist.Hist(*axes, data=np.eye(3) * 900 + 90))
    return hu.Unfolder(response, "ibu", systematics=[hu.Systematic(MARKUP, scale=0.1)])


def unfold_with_markup():
    return replace(build_markup_unfolder().unfold(MARKUP_DATA), settings={MARKUP: MARKUP})


def unfold_with_latin1_label():
    """Return a result whose axis label is decoded like a Latin-1 title that uproot has read."""
    axis = hist.axis.Regular(2, 0, 1, label=b"\xb5m".decode(errors="surrogateescape"))
    values = np.linspace(0, 1, 500)
    response = hu.Response.empty(axis, axis).fill(values, values)
    return hu.Unfolder(response, "ibu", errors=None).unfold([40, 50])
