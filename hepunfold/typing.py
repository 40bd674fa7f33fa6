"""Type aliases and protocols of the public interface and of the numerical code."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol

import boost_histogram as bh
import numpy as np
from numpy.typing import ArrayLike, NDArray
from uhi.typing.plottable import PlottableAxis, PlottableHistogram

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Array = NDArray[Any]
type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]
# Sparse if it is large and mostly empty. `hepunfold.matrices` has the operations on both types.
type Matrix = Array | csr_array

# The value that `to_record` returns and `from_record` takes: nested lists and dicts with string
# keys, whose leaves are None, numbers, strings and numeric arrays. A saved file holds nothing else.
type Record = dict[str, Any]

# A file path, optionally followed by a colon and the key of an object in the file.
type FilePath = str | PathLike[str]


class RootObject(Protocol):
    """An object of a PyROOT session, such as a TH2D or a TMatrixD."""

    def ClassName(self) -> str:
        """Return the name of the C++ class."""


class UprootModel(Protocol):
    """An object that uproot has read from a file."""

    @property
    def classname(self) -> str:
        """The name of the C++ class."""


class SupportsHistogram(Protocol):
    """An object that converts itself to a histogram, such as a `Spectrum`."""

    def to_histogram(self, name: str) -> object:
        """Return the contents as hepunfold's internal histogram."""


# A UHI histogram, a ROOT object, "file.root:key", the tuple of `np.histogram`, or bin contents.
type HistogramLike = (
    PlottableHistogram
    | bh.Histogram[Any]
    | RootObject
    | UprootModel
    | SupportsHistogram
    | FilePath
    | tuple[ArrayLike, ...]
    | ArrayLike
)

# One histogram, or one for each channel.
type DataLike = HistogramLike | Mapping[str, HistogramLike]

# A `hist`, boost-histogram or UHI axis, or a sequence of bin edges.
type AxisLike = bh.axis.Axis | PlottableAxis | Sequence[float] | FloatArray

# The name of a built-in prior, or a log density of truth spectra.
type PriorSpec = str | Callable[[FloatArray], ArrayLike]


class Future[Value](Protocol):
    """The handle that `Executor.submit` returns."""

    def result(self) -> Value:
        """Wait for the task and return its value."""

    def cancel(self) -> object:
        """Cancel the task if it has not started."""


class Executor(Protocol):
    """A `concurrent.futures` executor or a Dask client."""

    def submit[Value](self, function: Callable[..., Value], /, *args: Any) -> Future[Value]:
        """Schedule ``function(*args)``."""
