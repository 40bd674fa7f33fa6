"""`RooUnfoldResponse`."""

import copy
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np

from hepunfold.binning import Axis
from hepunfold.errors import InputError, check_choice, check_count
from hepunfold.inputs import Histogram, read_histogram, resolve_object
from hepunfold.inputs.root_objects import import_pyroot, is_pyroot_object
from hepunfold.inputs.roounfold_response import is_overflow_enabled, is_roounfold_response
from hepunfold.linalg import safe_divide
from hepunfold.outputs.roounfold_response import RooUnfoldContents
from hepunfold.response import MigrationCounts
from hepunfold.roounfold.arguments import is_null, is_object_path, split_strings
from hepunfold.roounfold.converters import (
    Converter,
    HistogramOutput,
    MatrixOutput,
    VectorOutput,
    create_converter,
)
from hepunfold.roounfold.filling import ResponseFiller
from hepunfold.roounfold.folding import QUADRATURE_NODE_COUNT, FoldedFunction
from hepunfold.roounfold.histograms import ResponseHistograms
from hepunfold.roounfold.named import NAME_KEYWORDS, TNamedMixin, get_name_and_title
from hepunfold.roounfold.root_keys import write_key
from hepunfold.roounfold.vector_layout import VectorLayout, extend_axis
from hepunfold.typing import Array, FilePath, HistogramLike, RootObject, UprootModel

MAX_BIN_COUNT = 1_000_000  # rejects an argument in the wrong position before any allocation

# The parameter names of RooUnfold's constructors, each constructor's in positional order.
_SETUP_KEYWORDS = (
    *("nb", "xlo", "xhi"),
    *("nm", "mlo", "mhi", "nt", "tlo", "thi"),
    *("measured", "truth", "response"),
)

# A response of this package, or a C++ one from PyROOT, from uproot or as "file.root:key".
type ResponseLike = RooUnfoldResponse | RootObject | UprootModel | FilePath


class RooUnfoldResponse(TNamedMixin):
    """A response with RooUnfold's names and conventions. Matrices are [measured][truth].

    The arguments are those of `Setup`, optionally followed by a name, a title and `overflow`.
    `hepunfold.Response` accepts an instance as its input.
    """

    name, title = "response", "Response"
    _filler: ResponseFiller | None = None
    _use_overflow = False

    def __init__(self, *arguments: object, overflow: bool = False, **keywords: object) -> None:
        for key in keywords:
            check_choice("parameter of RooUnfoldResponse", key, _SETUP_KEYWORDS + NAME_KEYWORDS)
        arguments += tuple(keywords[key] for key in _SETUP_KEYWORDS if key in keywords)
        sources, strings = split_strings(
            [resolve_object(value) if is_object_path(value) else value for value in arguments]
        )
        # An integer that follows a histogram is `overflow`.
        if len(sources) > 2 and isinstance(sources[-1], int) and not isinstance(sources[-2], Real):
            overflow = bool(sources.pop())
        while len(sources) > 3 and sources[-1] is None:  # a null pointer as the name or title
            sources.pop()
        if sources:
            self.Setup(*sources)
        if overflow:
            self.UseOverflow()
        self._initialize_names(strings, keywords)

    def Setup(self, *arguments: object) -> Self:
        """Replace the bins and the contents.

        The arguments are ``(bins, low, high)``, once or for the measured and then the truth side;
        ``(measured, truth)`` histograms for their bins alone; ``(measured, truth, response)``; or
        another response, which may be a C++ one from PyROOT, from uproot or as ``"file.root:key"``.
        """
        sources = [None if is_null(value) else resolve_object(value) for value in arguments]
        use_pyroot = any(map(is_pyroot_object, sources))
        if len(sources) in (3, 6) and all(isinstance(source, Real) for source in sources):
            measured_axis, truth_axis = _build_axis(*sources[:3]), _build_axis(*sources[-3:])
            histograms = ResponseHistograms.from_axes((measured_axis,), (truth_axis,))
            use_pyroot = "ROOT" in sys.modules
        elif len(sources) in (2, 3):
            histograms = _read_histogram_arguments(sources)
        elif len(sources) == 1 and isinstance(other := sources[0], RooUnfoldResponse):
            histograms, use_pyroot = other.histograms, other._get_filler().use_pyroot
            self._use_overflow, self.name, self.title = other._use_overflow, other.name, other.title
        elif len(sources) == 1 and is_roounfold_response(sources[0]):
            histograms = ResponseHistograms.from_roounfold_response(sources[0])
            self._use_overflow = is_overflow_enabled(sources[0])
            self.SetNameTitle(*get_name_and_title(sources[0]))
        else:
            raise InputError(
                "A RooUnfoldResponse is made from (bins, low, high), once or twice; from "
                "(measured, truth) or (measured, truth, response); or from another response. "
                f"The arguments were ({', '.join(type(source).__name__ for source in sources)})."
            )
        self._filler = ResponseFiller(histograms, use_pyroot)
        self._use_overflow &= self._is_one_dimensional()
        return self

    def Clone(self, name: str = "") -> Self:
        """Return an independent copy."""
        clone = copy.copy(self)
        clone.name = name or self.name
        return clone

    def __getstate__(self) -> dict[str, object]:
        """Give a copy or a pickle a new filler, without buffers or shared histograms."""
        filler = self._filler and ResponseFiller(self.histograms, self._filler.use_pyroot)
        return self.__dict__ | {"_filler": filler}

    # The interface to the rest of hepunfold

    @property
    def histograms(self) -> ResponseHistograms:
        """The current contents."""
        return self._get_filler().collect_histograms()

    @property
    def simulation(self) -> MigrationCounts:
        """The current contents over the elements of the vectors."""
        return self.histograms.to_migration_counts(self._use_overflow)

    @property
    def measured_layout(self) -> VectorLayout:
        """The layout of measured vectors."""
        return VectorLayout(self._get_filler().measured_axes, self._use_overflow)

    @property
    def truth_layout(self) -> VectorLayout:
        """The layout of truth vectors."""
        return VectorLayout(self._get_filler().truth_axes, self._use_overflow)

    def to_histograms(self) -> dict[str, Histogram]:
        """Return the current contents in the form that `hepunfold.Response` reads."""
        return self.histograms.to_dict()

    def to_contents(self) -> RooUnfoldContents:
        """Return the data members of the equivalent C++ object."""
        histograms = self.histograms
        return RooUnfoldContents(
            histograms.to_dict(),
            self._use_overflow,
            self.name,
            self.title,
            histograms.entry_counts,
            histograms.names_and_titles,
        )

    @classmethod
    def from_stored(cls, model: UprootModel, use_pyroot: bool) -> Self:
        """Convert a response that uproot read; its outputs are ROOT objects if `use_pyroot`."""
        response = cls(model)
        response._filler = ResponseFiller(response.histograms, use_pyroot)
        return response

    # Filling

    def Fill(self, *entry: float, **keywords: float) -> None:
        """Add a matched entry: ``(xr, xt, w=1)``, ``(xr, yr, xt, yt, w=1)`` and so on."""
        self._get_filler().fill("Fill", entry, keywords)

    def Miss(self, *entry: float, **keywords: float) -> None:
        """Add an entry that was not measured: ``(xt, w=1)``, ``(xt, yt, w=1)`` and so on."""
        self._get_filler().fill("Miss", entry, keywords)

    def Fake(self, *entry: float, **keywords: float) -> None:
        """Add an entry that has no truth: ``(xr, w=1)``, ``(xr, yr, w=1)`` and so on."""
        self._get_filler().fill("Fake", entry, keywords)

    def Add(self, other: ResponseLike) -> None:
        """Add the entries of another response."""
        if self._filler is None:
            self.Setup(other)
        else:
            self._filler.add_histograms(RooUnfoldResponse(other).histograms)

    def Merge(self, others: Iterable[ResponseLike]) -> None:
        """Add the entries of each response in `others`."""
        for other in others:
            self.Add(other)

    def Reset(self) -> None:
        """Remove all entries, and keep the bins."""
        if filler := self._filler:
            histograms = ResponseHistograms.from_axes(filler.measured_axes, filler.truth_axes)
            self._filler = ResponseFiller(histograms, filler.use_pyroot)

    # Bins

    def UseOverflow(self, use: bool = True) -> None:
        """Make the flow bins the first and last elements of every vector."""
        if use and self._filler and not self._is_one_dimensional():
            raise InputError(
                f"UseOverflow is for one dimension, not for {self.GetDimensionMeasured()} measured "
                f"and {self.GetDimensionTruth()} truth axes. Use hu.Response with flow=True."
            )
        self._use_overflow = bool(use)

    def UseOverflowStatus(self) -> bool:
        """Return True if the vectors include the flow bins."""
        return self._use_overflow

    def GetDimensionMeasured(self) -> int:
        """Return the number of measured axes."""
        return len(self._get_filler().measured_axes)

    def GetDimensionTruth(self) -> int:
        """Return the number of truth axes."""
        return len(self._get_filler().truth_axes)

    def GetNbinsMeasured(self) -> int:
        """Return the number of measured bins, without flow bins."""
        return VectorLayout(self._get_filler().measured_axes).size

    def GetNbinsTruth(self) -> int:
        """Return the number of truth bins, without flow bins."""
        return VectorLayout(self._get_filler().truth_axes).size

    # Histograms

    def Hmeasured(self) -> HistogramOutput:
        """Return the measured histogram, including the fakes."""
        return self._get_filler().share_histogram("measured")

    def Htruth(self) -> HistogramOutput:
        """Return the truth histogram, including the misses."""
        return self._get_filler().share_histogram("truth")

    def Hfakes(self) -> HistogramOutput:
        """Return the histogram of fakes."""
        return self._get_filler().share_histogram("fakes")

    def Hresponse(self) -> HistogramOutput:
        """Return the matched entries, with measured on x and truth on y."""
        return self._get_filler().share_histogram("migration")

    def HresponseNoOverflow(self) -> HistogramOutput:
        """Return the matched entries with empty flow bins; those in use become ordinary bins."""
        migration = self.histograms.migration
        vectors = VectorLayout(migration.axes, self._use_overflow).flatten_histogram(migration)
        axes = tuple(map(extend_axis, migration.axes)) if self._use_overflow else migration.axes
        histogram = VectorLayout(axes).build_histogram(*vectors)
        return self._converter.to_histogram(histogram, "response", "Response")

    def Write(self, name: str | None = "", option: int = 0, bufsize: int = 0) -> int:
        """Write a C++ RooUnfoldResponse to ROOT's current directory; return the number of bytes.

        The key is `name`, or else the name of the response. `option` may be ``TObject.kOverwrite``
        or ``TObject.kWriteDelete``.
        """
        pyroot = import_pyroot()
        flags = {"overwrite": pyroot.TObject.kOverwrite, "writedelete": pyroot.TObject.kWriteDelete}
        options = " ".join(text for text, flag in flags.items() if option & flag)
        directory = pyroot.TDirectory.CurrentDirectory().load()
        return write_key(directory, str(name or self.name), self.to_contents(), options)

    def HasFakes(self) -> bool:
        """Return True if there are fakes."""
        return bool(self.histograms.fakes.sumw.any())

    def FakeEntries(self) -> float:
        """Return the number of fakes; those from input histograms count by effective entries."""
        return self.histograms.entry_counts["fakes"]

    # Vectors and matrices

    def Vmeasured(self) -> VectorOutput:
        """Return the measured spectrum."""
        return self._to_vector(self.measured_layout, self.histograms.measured.sumw)

    def Emeasured(self) -> VectorOutput:
        """Return the errors of the measured spectrum."""
        return self._to_vector(self.measured_layout, np.sqrt(self.histograms.measured.variances))

    def Vtruth(self) -> VectorOutput:
        """Return the truth spectrum."""
        return self._to_vector(self.truth_layout, self.histograms.truth.sumw)

    def Etruth(self) -> VectorOutput:
        """Return the errors of the truth spectrum."""
        return self._to_vector(self.truth_layout, np.sqrt(self.histograms.truth.variances))

    def Vfakes(self) -> VectorOutput:
        """Return the spectrum of fakes."""
        return self._to_vector(self.measured_layout, self.histograms.fakes.sumw)

    def Vefficiency(self) -> VectorOutput:
        """Return the fraction of each truth bin that is measured."""
        return self._converter.to_vector(self.simulation.matrix.sum(axis=0))

    def Vpurity(self) -> VectorOutput:
        """Return ``N[i, i] / measured[i]`` for each index i that both sides have."""
        simulation = self.simulation
        diagonal = np.diag(simulation.counts)
        purity = safe_divide(diagonal, simulation.measured[: diagonal.size])
        return self._converter.to_vector(purity)

    def Mresponse(self, norm: bool = True) -> MatrixOutput:
        """Return the probabilities ``P = N / truth`` if `norm`, and otherwise the counts N."""
        simulation = self.simulation
        return self._converter.to_matrix(simulation.matrix if norm else simulation.counts)

    def Eresponse(self, norm: bool = True) -> MatrixOutput:
        """Return the errors of `Mresponse`, with the truth spectrum treated as exact."""
        simulation = self.simulation
        errors = np.sqrt(simulation.count_variances)
        return self._converter.to_matrix(
            safe_divide(errors, np.abs(simulation.truth)) if norm else errors
        )

    def __call__(self, measured: int, truth: int) -> float:
        """Return ``P[measured, truth]``; the indices start at 0."""
        return float(self.simulation.matrix[measured, truth])

    # Folding

    def Vfolded(self, truth: HistogramLike | None) -> VectorOutput:
        """Return P times a truth vector, without fakes."""
        use_pyroot = self._get_filler().use_pyroot or is_pyroot_object(truth)
        return create_converter(use_pyroot).to_vector(self._fold_truth(truth))

    def ApplyToTruth(
        self, truth: HistogramLike | None = None, name: str = "AppliedResponse"
    ) -> HistogramOutput:
        """Return P times a truth histogram, by default the simulated one, without fakes."""
        folded = self._fold_truth(truth)
        histogram = self.measured_layout.build_histogram(folded, np.abs(folded))
        converter = self._converter if is_null(truth) else create_converter(is_pyroot_object(truth))
        return converter.to_histogram(histogram, name, name)

    def MakeFoldingFunction(
        self, function: Callable[..., float] | RootObject, eps: float = 1e-12, verbose: bool = False
    ) -> FoldedFunction | RootObject:
        """Return a function whose value is the folded content of the measured bin at a point.

        The content of a truth bin is the mean of `function` over it, or with ``eps=0`` the value
        at its center. A TF1, TF2 or TF3 gives one with the same parameters, for a fit to the data.
        A Python function of ``(*coordinates, *parameters)`` gives one with that signature.
        """
        if self._use_overflow:
            raise InputError("A function has no value in a flow bin. Call UseOverflow(False).")
        node_count = QUADRATURE_NODE_COUNT if eps else 1
        folded_function = FoldedFunction(
            function, self.simulation.matrix, self.measured_layout, self.truth_layout, node_count
        )
        return folded_function.to_root_function() if is_pyroot_object(function) else folded_function

    def _get_filler(self) -> ResponseFiller:
        if self._filler is None:
            raise InputError("This RooUnfoldResponse has no bins yet. Call Setup first.")
        return self._filler

    @property
    def _converter(self) -> Converter:
        return create_converter(self._get_filler().use_pyroot)

    def _is_one_dimensional(self) -> bool:
        return self.GetDimensionMeasured() == self.GetDimensionTruth() == 1

    def _to_vector(self, layout: VectorLayout, cells: Array) -> VectorOutput:
        return self._converter.to_vector(layout.flatten_cells(cells))

    def _fold_truth(self, truth: HistogramLike | None) -> Array:
        simulation = self.simulation
        if is_null(truth):
            return simulation.matrix @ simulation.truth
        return simulation.matrix @ self.truth_layout.read_vectors(truth, "truth", "truth")[0]


def _read_histogram_arguments(arguments: list[Any]) -> ResponseHistograms:
    """Read ``(measured, truth)`` or ``(measured, truth, response)``; as in C++, 0 is null."""
    sources: list[Any] = [
        None if isinstance(argument, int) and argument == 0 else argument for argument in arguments
    ]
    if len(sources) == 3:
        histograms = ResponseHistograms.from_totals(*sources)
    else:
        measured, truth = (read_histogram(source, "binning") for source in sources)
        histograms = ResponseHistograms.from_axes(measured.axes, truth.axes)
    names_and_titles = {
        key: (source.GetName(), source.GetTitle())
        for key, source in zip(("measured", "truth", "migration"), sources, strict=False)
        if is_pyroot_object(source)
    }
    return replace(histograms, names_and_titles=names_and_titles)


def _build_axis(bin_count: Any, low: Any, high: Any) -> Axis:
    check_count("The number of bins", bin_count, 1, MAX_BIN_COUNT)
    return Axis.from_range(bin_count, low, high)
