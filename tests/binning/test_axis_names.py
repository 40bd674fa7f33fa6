"""Inputs whose axis names denote different variables are not combined."""

import hist
import numpy as np
import pytest

import hepunfold as hu
from tests.inputs.helpers import unfold_exactly

VALUES = np.repeat([0.5, 1.5], 100)
MASS_MIGRATION = hist.Hist(
    *(hist.axis.Regular(2, 0, 2, name=name) for name in ("mass", "gen_mass"))
).fill(VALUES, VALUES)


def make_axis(name):
    return hist.axis.Regular(2, 0, 2, name=name)


def make_response(name):
    return hu.Response.empty(make_axis(name), make_axis(name)).fill(VALUES, VALUES)


def make_data(name):
    return hist.Hist(make_axis(name)).fill(VALUES)


@pytest.mark.parametrize(
    "combine",
    [
        lambda response: response + make_response("mass"),
        lambda response: unfold_exactly(response, make_data("mass")),
        lambda response: unfold_exactly(response, make_data("pt")).chi2(make_data("mass")),
        lambda response: hu.Unfolder(response, "invert", background={"qcd": make_data("mass")}),
        lambda response: hu.Unfolder({"a": response, "b": make_response("mass")}, "invert"),
        lambda response: hu.Unfolder(
            response, "invert", systematics=[hu.Systematic("scale", response=MASS_MIGRATION)]
        ),
        lambda response: hu.Unfolder(
            response, "invert", systematics=[hu.Systematic("scale", response=make_response("mass"))]
        ),
        lambda _: hu.Spectrum(make_axis("pt")) + hu.Spectrum(make_axis("mass")),
    ],
    ids=["add", "data", "prediction", "background", "channel", "matrix", "response", "spectrum"],
)
def test_different_axis_names_are_refused(combine):
    with pytest.raises(hu.InputError, match="'mass' where 'pt'"):
        combine(make_response("pt"))


@pytest.mark.parametrize("name", ["", "pt", "pT", "ptreco", "jet_pt", "reco", "x", "axis0"])
def test_names_of_one_variable_are_accepted(name):
    unfold_exactly(make_response("reco_jet_pt"), make_data(name))


def test_swapped_axes_with_similar_names_are_refused():
    axes = [make_axis("reco_pt"), make_axis("reco_eta")]
    response = hu.Response.empty(axes, axes).fill((VALUES, VALUES), (VALUES, VALUES))
    with pytest.raises(hu.InputError, match="'eta' where 'reco_pt'"):
        unfold_exactly(response, hist.Hist(make_axis("eta"), make_axis("pt")).fill(VALUES, VALUES))
