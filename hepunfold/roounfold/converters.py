"""Conversion of outputs to ROOT objects, or to `hist` and NumPy objects."""

from dataclasses import replace
from typing import Any

import hist
import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.errors import InputError
from hepunfold.inputs import Histogram, read_histogram
from hepunfold.inputs.root_objects import import_pyroot, is_pyroot_object
from hepunfold.outputs.roounfold_response import count_effective_entries
from hepunfold.roounfold.vector_layout import VectorLayout
from hepunfold.typing import Array, FloatArray, HistogramLike, RootObject

type VectorOutput = FloatArray | RootObject  # an array or a TVectorD
type MatrixOutput = FloatArray | RootObject  # an array or a TMatrixD
type GraphOutput = tuple[FloatArray, FloatArray] | RootObject  # x and y, or a TGraph
type HistogramOutput = hist.Hist[Any] | RootObject  # a `hist.Hist`, or a TH1D, TH2D or TH3D


class PythonConverter:
    """Creates `hist` and NumPy objects. Each is a copy that the caller may modify."""

    def to_vector(self, values: Array) -> VectorOutput:
        """Return a one-dimensional array."""
        return np.array(values, dtype=float)

    def to_matrix(self, values: Array) -> MatrixOutput:
        """Return a two-dimensional array."""
        return np.array(values, dtype=float)

    def to_graph(self, x: Array, y: Array) -> GraphOutput:
        """Return the coordinates as two arrays."""
        return np.array(x, dtype=float), np.array(y, dtype=float)

    def to_histogram(
        self, source: Histogram, name: str, title: str, entry_count: float | None = None
    ) -> HistogramOutput:
        """Return a `hist.Hist` with flow bins, which stores no `entry_count`."""
        axes = source.axes
        if len({axis.name for axis in axes}) < len(axes):  # `hist` requires unique names
            axes = tuple(replace(axis, name="") for axis in axes)
        histogram = Binning(axes, flow=True).to_hist(source.sumw.ravel(), source.variances.ravel())
        histogram.name, histogram.label = name, title
        return histogram

    def overwrite_histogram(self, target: Any, source: Histogram, entry_count: float) -> None:
        """Copy the contents of `source` into `target`, an output of `to_histogram`."""
        # The category axes of `hist` have no underflow.
        cells = tuple(slice(int(axis.kind == "category"), None) for axis in source.axes)
        view = target.view(flow=True)
        view.value, view.variance = source.sumw[cells], source.variances[cells]

    def to_profile(self, axis: Axis, x: Array, y: Array, name: str, title: str) -> HistogramOutput:
        """Return a `hist.Hist` with the mean of `y` in each bin of `x`."""
        axes: list[Any] = [axis.to_hist()]
        profile = hist.Hist(*axes, storage=hist.storage.Mean(), name=name, label=title)
        return profile.fill(x, sample=y)

    def to_ntuple(self, values: Array, name: str) -> VectorOutput:
        """Return a one-dimensional array."""
        return self.to_vector(values)


class RootConverter:
    """Creates PyROOT objects."""

    def to_vector(self, values: Array) -> VectorOutput:
        """Return a TVectorD."""
        return import_pyroot().TVectorD(len(values), np.array(values, dtype=float))

    def to_matrix(self, values: Array) -> MatrixOutput:
        """Return a TMatrixD."""
        return import_pyroot().TMatrixD(*values.shape, np.array(values, dtype=float).ravel())

    def to_graph(self, x: Array, y: Array) -> GraphOutput:
        """Return a TGraph."""
        return release_ownership(import_pyroot().TGraph(self.to_vector(x), self.to_vector(y)))

    def to_histogram(
        self, source: Histogram, name: str, title: str, entry_count: float | None = None
    ) -> Any:
        """Return a TH1D, TH2D or TH3D in no directory, by default with its effective entries."""
        pyroot, axes = import_pyroot(), source.axes
        # ROOT's constructors take either a range for every axis, or edges for every axis.
        is_regular = all(axis.kind != "variable" for axis in axes)
        bin_arguments: list[object] = []
        for axis in axes:
            limits = axis.edges[[0, -1]].tolist() if is_regular else [np.array(axis.edges)]
            bin_arguments += [len(axis), *limits]
        # In the current directory, it would replace any histogram with the same name.
        with pyroot.TDirectory.TContext(pyroot.nullptr):
            histogram = getattr(pyroot, f"TH{len(axes)}D")(name, title, *bin_arguments)
        histogram.Sumw2()
        for axis, letter in zip(axes, "XYZ", strict=False):
            root_axis = getattr(histogram, f"Get{letter}axis")()
            root_axis.SetTitle(axis.label)
            for bin_number, bin_name in enumerate(axis.bin_names, start=1):
                if bin_name:
                    root_axis.SetBinLabel(bin_number, bin_name)
        if entry_count is None:
            entry_count = count_effective_entries(source)
        self.overwrite_histogram(histogram, source, entry_count)
        return release_ownership(histogram)

    def overwrite_histogram(self, target: Any, source: Histogram, entry_count: float) -> None:
        """Copy the contents of `source` into `target`, an output of `to_histogram`."""
        cell_count = source.sumw.size
        target.Set(cell_count, source.sumw.flatten(order="F"))
        target.GetSumw2().Set(cell_count, source.variances.flatten(order="F"))
        target.ResetStats()
        target.SetEntries(entry_count)

    def to_profile(self, axis: Axis, x: Array, y: Array, name: str, title: str) -> HistogramOutput:
        """Return a TProfile on a regular axis, in no directory."""
        pyroot = import_pyroot()
        with pyroot.TDirectory.TContext(pyroot.nullptr):
            profile = pyroot.TProfile(name, title, len(axis), *axis.edges[[0, -1]].tolist())
        for point in zip(x.tolist(), y.tolist(), strict=True):
            profile.Fill(*point)
        return release_ownership(profile)

    def to_ntuple(self, values: Array, name: str) -> VectorOutput:
        """Return a TNtuple with the one branch `name`, in no directory."""
        pyroot = import_pyroot()
        with pyroot.TDirectory.TContext(pyroot.nullptr):
            ntuple = pyroot.TNtuple(name, name, name)
        for value in values.tolist():
            ntuple.Fill(value)
        return release_ownership(ntuple)


type Converter = PythonConverter | RootConverter


def create_converter(use_pyroot: bool) -> Converter:
    """Return the converter to ROOT objects if `use_pyroot`, and to Python objects otherwise."""
    return RootConverter() if use_pyroot else PythonConverter()


def convert_to_template(
    values: VectorOutput, errors: HistogramLike, template: HistogramLike | None = None
) -> HistogramOutput:
    """Return a histogram of `values` with the bins, the name and the title of `template`.

    The arguments are ``(values, errors, template)``, or ``(values, template)`` for errors of 0.
    A vector with two more elements than a one-dimensional template also fills the flow bins.
    """
    vector = np.array(values, dtype=float)
    variances = np.zeros_like(vector) if template is None else np.array(errors, dtype=float) ** 2
    source: Any = errors if template is None else template
    axes = read_histogram(source, "template").axes
    layout = VectorLayout(axes, flow=len(axes) == 1 and vector.size == len(axes[0]) + 2)
    if not vector.shape == variances.shape == (layout.size,):
        raise InputError(
            f"convertTH1 got {vector.size} values and {variances.size} errors, but the template "
            f"has {layout.size} bins. Pass one value for each bin."
        )
    histogram = layout.build_histogram(vector, variances)
    if is_pyroot_object(source):
        return RootConverter().to_histogram(histogram, source.GetName(), source.GetTitle())
    name, title = (getattr(source, key, None) or "" for key in ("name", "label"))
    return PythonConverter().to_histogram(histogram, name, title)


def overwrite_vector(target: Any, values: Array) -> None:
    """Copy `values` into an output argument: a TVectorD, a list, or an array of the same size."""
    if is_pyroot_object(target):
        target.ResizeTo(len(values))
        target.SetElements(np.array(values, dtype=float))
    else:
        target[:] = values.tolist()


def append_element(target: Any, element: object) -> None:
    """Append `element` to an output argument: a list or a ``std::vector``."""
    (target.append if isinstance(target, list) else target.push_back)(element)


def release_ownership(root_object: Any) -> RootObject:
    """Exempt `root_object` from garbage collection, so that ``Hunfold().Draw()`` persists."""
    import_pyroot().SetOwnership(root_object, False)
    return root_object
