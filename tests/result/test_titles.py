"""The titles of quantities and bins."""

from dataclasses import replace

import hist
import numpy as np
import pytest

import hepunfold as hu
from hepunfold.result.titles import format_bin, format_quantity


def build_result(*labels):
    binning = hu.Binning.of([hist.axis.Regular(2, -1, 1, label=label) for label in labels])
    response = hu.Response.from_matrix(np.eye(binning.size))
    return replace(hu.Unfolder(response, "invert").unfold([9] * binning.size), binning=binning)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Jet p_{T} [GeV]"], "d$N$ / d$p_{T}$ [1/GeV]"),
        (["$m$ (GeV)", "Jet width"], "d$^2N$ / d$m$ d(Jet width) [1/GeV]"),
        (["log $x$"], "d$N$ / d(log $x$)"),
        ([""], "Entries / bin width"),
    ],
)
def test_density_is_titled_as_derivative(labels, expected):
    assert format_quantity(build_result(*labels).density()) == expected


def test_title_follows_normalization_and_arguments():
    result = build_result("$y$", "$m$ [GeV]").cross_section(10)
    assert format_quantity(result, units="pb") == "Cross section [pb]"
    assert format_quantity(result.density()) == r"d$^2\sigma$ / d$y$ d$m$"
    assert (
        format_quantity(result.normalized(0).density()) == r"(1/$\sigma$) d$\sigma$ / d$m$ [1/GeV]"
    )
    assert format_quantity(result.density(), "#sigma [pb]", "pb") == r"$\sigma$ [pb]"


def test_bin_has_units_after_its_range():
    title = format_bin(build_result("$y$", "$m$ [GeV]").binning, 1)
    assert title == "\N{MINUS SIGN}1 ≤ $y$ < 0, 0 ≤ $m$ < 1 GeV"
