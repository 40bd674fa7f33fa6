"""Read and validate histograms, covariances and binnings from every supported source."""

from hepunfold.inputs.categories import select, select_variations
from hepunfold.inputs.converters import (
    BinningSource,
    convert_to_binning,
    is_numpy_histogram,
    read_bins,
    read_histogram,
)
from hepunfold.inputs.histogram import Histogram
from hepunfold.inputs.root_files import resolve_object, split_path
from hepunfold.inputs.tunfold_binning import read_binning

__all__ = [
    "BinningSource",
    "Histogram",
    "convert_to_binning",
    "is_numpy_histogram",
    "read_binning",
    "read_bins",
    "read_histogram",
    "resolve_object",
    "select",
    "select_variations",
    "split_path",
]
