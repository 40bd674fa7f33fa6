"""Build the ROOT histograms of a saved file: previews for ROOT users, and containers of bytes."""

from dataclasses import replace
from typing import Any

import hist
import numpy as np
import uproot
from uproot.writing.identify import to_TAxis, to_TH1x, to_TH2x

from hepunfold.binning import Axis, Binning
from hepunfold.binning.axis import replace_infinite_edges
from hepunfold.events import Spectrum
from hepunfold.latex import convert_latex_to_tlatex
from hepunfold.response import Response
from hepunfold.result import Result

MAX_ROOT_AXIS_COUNT = 3  # TH3
# A larger covariance is not written as a matrix, which would take over 32 MB, or 80 MB as text.
MAX_COVARIANCE_BINS = 2000
FLAT_AXIS_LABEL = "flat bin"
# uproot requires the moments that ROOT accumulates during filling. They are unknown here.
_TH1_MOMENTS = {"fTsumw": 0.0, "fTsumw2": 0.0, "fTsumwx": 0.0, "fTsumwx2": 0.0}
_TH2_MOMENTS = _TH1_MOMENTS | {"fTsumwy": 0.0, "fTsumwy2": 0.0, "fTsumwxy": 0.0}


def build_preview_histograms(obj: object) -> dict[str, object]:
    """Return the histograms, by key, that display `obj` in ROOT. `load` does not read them."""
    if isinstance(obj, Response):
        return {
            "simulated_truth": _build_drawable_histogram(obj.truth, obj.truth_binning),
            "simulated_measured": _build_drawable_histogram(obj.measured, obj.measured_binning),
        }
    if isinstance(obj, Spectrum):
        return {"spectrum": _build_drawable_histogram(obj.hist, obj.binning)}
    if not isinstance(obj, Result):
        return {}
    histograms: dict[str, object] = {"unfolded": _build_drawable_histogram(obj.hist, obj.binning)}
    if has_writable_covariance(obj):
        histograms["covariance"] = _build_covariance_histogram(obj)
    return histograms


def has_writable_covariance(result: Result) -> bool:
    """Return True if `result` has errors, and at most `MAX_COVARIANCE_BINS` bins."""
    return bool(result.uncertainties) and result.binning.size <= MAX_COVARIANCE_BINS


def build_byte_histogram(chunk: memoryview) -> object:
    """Return a TH1C whose cells, including the two flow cells, are the bytes of `chunk`."""
    cells = np.frombuffer(chunk, np.int8)
    bin_count = cells.size - 2
    axis = to_TAxis("xaxis", "", bin_count, 0.0, float(bin_count))
    return to_TH1x(
        None, "bytes of arrays", cells, fEntries=0.0, fSumw2=None, fXaxis=axis, **_TH1_MOMENTS
    )


def _build_drawable_histogram(histogram: hist.Hist, binning: Binning) -> hist.Hist:
    """Return a copy with TLatex titles and finite numbers. Its title lists what was replaced."""
    histogram = _flatten_if_needed(histogram, binning)
    axes = [Axis.from_axis_like(axis) for axis in histogram.axes]
    drawable: Any = hist.Hist(*map(_build_drawable_axis, axes), storage=hist.storage.Weight())
    cells: Any = histogram.view(flow=True)
    is_measured = np.isfinite(cells.value)
    has_error = is_measured & np.isfinite(cells.variance)
    drawable.view(flow=True).value = np.where(is_measured, cells.value, 0)
    drawable.view(flow=True).variance = np.where(has_error, cells.variance, 0)

    notes = [] if is_measured.all() else ["unmeasured bins are set to 0"]
    if (has_error != is_measured).any():
        notes.append("undefined errors are set to 0")
    for letter, axis in zip("xyz", axes, strict=False):
        for position, edge in (("first", axis.edges[0]), ("last", axis.edges[-1])):
            if np.isinf(edge):
                notes.append(f"the {position} {letter} bin is unbounded")
    drawable.title = ", ".join(notes)
    return drawable


def _build_drawable_axis(axis: Axis) -> Any:
    """Return a `hist` axis with TLatex labels and finite edges."""
    edges = replace_infinite_edges(axis.edges)
    categories = tuple(
        convert_latex_to_tlatex(item) if isinstance(item, str) else item for item in axis.categories
    )
    label = convert_latex_to_tlatex(axis.label)
    return replace(axis, edges=edges, label=label, categories=categories).to_hist()


def _flatten_if_needed(histogram: hist.Hist, binning: Binning) -> hist.Hist:
    """Flatten `histogram` in C order if it has more axes than ROOT supports."""
    if histogram.ndim <= MAX_ROOT_AXIS_COUNT:
        return histogram
    cells: Any = histogram.view(flow=binning.flow)
    flat_histogram = hist.Hist.new.Reg(cells.size, 0, cells.size, label=FLAT_AXIS_LABEL).Weight()
    flat_histogram[...] = cells.ravel()
    return flat_histogram


def _build_covariance_histogram(result: Result) -> object:
    """Return a TH2D over flat bins, with the axis of `result` if that is one-dimensional."""
    binning, cov = result.binning, result.cov
    if binning.is_grid and len(binning.axes) == 1 and not binning.flow:
        axis = _build_drawable_axis(Axis.from_axis_like(binning.axes[0].to_hist()))
    else:
        axis = hist.axis.Regular(binning.size, 0, binning.size, label=FLAT_AXIS_LABEL)
    edges = np.asarray(axis.edges, ">f8")
    bin_labels = uproot.to_writable(hist.Hist(axis)).member("fXaxis").member("fLabels")
    x_axis, y_axis = (
        to_TAxis(name, axis.label, binning.size, edges[0], edges[-1], edges, fLabels=bin_labels)
        for name in ("xaxis", "yaxis")
    )
    # ROOT stores big-endian cells, including flow cells, with x varying fastest.
    cells = np.zeros((binning.size + 2,) * 2, ">f8")
    np.copyto(cells[1:-1, 1:-1], cov.T, where=np.isfinite(cov.T))
    return to_TH2x(
        None,
        "covariance",
        cells.ravel(),
        fEntries=float(cov.size),
        fSumw2=None,
        fXaxis=x_axis,
        fYaxis=y_axis,
        **_TH2_MOMENTS,
    )
