"""Convert the method options that hold truth spectra or a penalty matrix to arrays."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from hepunfold.binning import Binning
from hepunfold.binning.cells import strip_flow_cells
from hepunfold.errors import InputError
from hepunfold.inputs import read_bins, read_histogram, resolve_object
from hepunfold.inputs.root_objects import convert_root_matrix, is_root_matrix
from hepunfold.typing import Array

SPECTRUM_OPTIONS = "prior", "bias"


def read_options(options: Mapping[str, object], truth_binning: Binning) -> dict[str, Any]:
    """Return `options` with each histogram in ``prior``, ``bias`` and ``bounds`` flattened.

    A matrix in ``penalty`` becomes an array.
    """
    converted = {
        name: _read_spectrum(value, name, truth_binning) if name in SPECTRUM_OPTIONS else value
        for name, value in options.items()
    }
    if (bounds := converted.get("bounds")) is not None:
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            raise InputError("bounds must be (lower, upper), each a number, a spectrum or None.")
        converted["bounds"] = [_read_bound(bound, truth_binning) for bound in bounds]
    penalty = converted.get("penalty")
    is_keyword = isinstance(penalty, str) and penalty.isidentifier()
    if not (penalty is None or is_keyword or isinstance(penalty, Mapping | Real)):
        converted["penalty"] = _read_penalty_matrix(penalty, truth_binning.size)
    return converted


def _read_penalty_matrix(source: Any, bin_count: int) -> Array:
    """Return [condition, truth bin]. A histogram has the truth bins on x, like TUnfold's GetL."""
    resolved = resolve_object(source)
    histogram = read_histogram(
        convert_root_matrix(resolved) if is_root_matrix(resolved) else resolved, "penalty"
    )
    matrix = strip_flow_cells(histogram.sumw)
    if not histogram.is_array and histogram.sumw.ndim == 2 and len(histogram.sumw) == bin_count:
        matrix = histogram.sumw[:, 1:-1]  # the flow bins of x are truth bins
    matrix = np.atleast_2d(matrix if histogram.is_array else matrix.T)
    if matrix.shape[1:] != (bin_count,):
        raise InputError(
            f"The penalty has shape {matrix.shape}, as (conditions, bins), but there are "
            f"{bin_count} truth bins. An array needs a column for each, and a histogram an x bin."
        )
    return matrix


def _read_spectrum(value: Any, name: str, truth_binning: Binning) -> object:
    """Flatten a histogram. Return None, a number, a keyword or a function unchanged."""
    is_keyword = isinstance(value, str) and value.isidentifier()
    # Some histograms, of UHI or of ROOT, are callable.
    is_function = callable(value) and not (hasattr(value, "axes") or hasattr(value, "GetXaxis"))
    if value is None or is_keyword or is_function or isinstance(value, Real):
        return value
    return read_bins(value, truth_binning, name, "truth")[0]


def _read_bound(bound: object, truth_binning: Binning) -> object:
    # An array of bounds may hold infinities, which `read_bins` rejects.
    if isinstance(bound, np.ndarray | list) and np.size(bound) == truth_binning.size:
        return np.ravel(bound).astype(float)
    return _read_spectrum(bound, "bound", truth_binning)
