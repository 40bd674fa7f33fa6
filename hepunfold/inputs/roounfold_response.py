"""Extract the histograms of a RooUnfoldResponse of any version, from uproot or PyROOT."""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from hepunfold.inputs.converters import read_histogram
from hepunfold.inputs.histogram import Histogram
from hepunfold.inputs.root_objects import is_null_pointer, is_uproot_model

# The C++ data member, which uproot reads, and the accessor, which PyROOT calls.
MEMBER_AND_ACCESSOR_BY_ROLE = {
    "migration": ("_res", "Hresponse"),
    "truth": ("_tru", "Htruth"),
    "measured": ("_mes", "Hmeasured"),
    "fakes": ("_fak", "Hfakes"),
}


def is_roounfold_response(source: object) -> bool:
    """Return True for a RooUnfoldResponse of uproot, PyROOT or `hepunfold.roounfold`."""
    class_name = getattr(source, "classname", "")
    return class_name.startswith("RooUnfoldResponse") or hasattr(source, "Hresponse")


def is_overflow_enabled(source: Any) -> bool:
    """Return the setting of ``RooUnfoldResponse::UseOverflow``."""
    if is_uproot_model(source):
        return bool(source.member("_overflow"))
    return bool(source.UseOverflowStatus())


def is_density_enabled(source: Any) -> bool:
    """Return ``RooUnfoldResponse::_density``: whether its histograms are divided by bin volumes."""
    if is_uproot_model(source):
        return bool(source.member("_density", none_if_missing=True))
    return hasattr(source, "UseDensityStatus") and bool(source.UseDensityStatus())


def read_roounfold_histograms(source: Any) -> dict[str, Histogram]:
    """Return the ``migration``, ``truth``, ``measured`` and ``fakes`` histograms, as counts."""
    if hasattr(source, "to_histograms"):  # the class of `hepunfold.roounfold`
        return source.to_histograms()
    histograms = {}
    for role, (member, accessor) in MEMBER_AND_ACCESSOR_BY_ROLE.items():
        if is_uproot_model(source):
            root_histogram = source.member(member, none_if_missing=True)
        else:
            root_histogram = getattr(source, accessor)()
        if root_histogram is not None and not is_null_pointer(root_histogram):
            histograms[role] = read_histogram(
                root_histogram, f"RooUnfoldResponse's {role} histogram"
            )
    if is_density_enabled(source):
        histograms = {role: _multiply_by_volumes(item) for role, item in histograms.items()}
    if "fakes" not in histograms:
        measured = histograms["measured"]
        histograms["fakes"] = replace(measured, sumw=np.zeros_like(measured.sumw), sumw2=None)
    return histograms


def _multiply_by_volumes(density: Histogram) -> Histogram:
    """Convert to counts. A flow bin is as wide as its neighbor, as in ``TAxis::GetBinWidth``."""
    widths = (np.pad(np.diff(axis.edges), 1, "edge") for axis in density.axes)
    volumes = reduce(np.multiply.outer, widths)
    return replace(density, sumw=density.sumw * volumes, sumw2=density.variances * volumes**2)
