"""The matrices of a HEPData submission: covariances, the smearing matrix and the response."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hepunfold.binning import Binning
from hepunfold.latex import convert_tlatex_to_latex
from hepunfold.matrices import list_cells
from hepunfold.outputs.hepdata_tables import (
    HepdataTable,
    Variable,
    build_axis_variables,
    build_header,
    build_number_variable,
)
from hepunfold.response import Response
from hepunfold.result import Result, get_estimate
from hepunfold.result.joining import get_part_bins
from hepunfold.typing import Array, IndexArray

type Bins = Binning | int  # a number of bins, which are then numbered from 1


@dataclass(frozen=True, eq=False)
class HepdataMatrix:
    """A matrix that becomes a table with a row for each element, or a NumPy file if it is large.

    Attributes
    ----------
    kind
        The first word of its file name.
    binnings, prefixes
        The bins of its rows and of its columns, and the words that precede their names.
    compute_values
        Returns the matrix, or its elements at `cells`. A large one may never be needed.
    cells
        The rows and the columns of the nonzero elements, if only those are written.
    is_optional
        Whether it is omitted from a submission that is otherwise too large.
    """

    kind: str
    name: str
    description: str
    header: dict[str, str]
    binnings: tuple[Bins, Bins]
    compute_values: Callable[[], Array]
    prefixes: tuple[str, str] = ("", "")
    cells: tuple[IndexArray, IndexArray] | None = None
    is_optional: bool = True

    @property
    def element_count(self) -> int:
        """The number of elements that are written."""
        return self.cells[0].size if self.cells else math.prod(map(_get_bin_count, self.binnings))

    @property
    def array_bytes(self) -> int:
        """The size of `serialize_array`, without its header."""
        return 8 * self.element_count * (3 if self.cells else 1)

    def build_table(self) -> HepdataTable:
        """Return the table, in row-major order."""
        cells = self.cells or np.divmod(
            np.arange(self.element_count), _get_bin_count(self.binnings[1])
        )
        variables = []
        for binning, prefix, indices in zip(self.binnings, self.prefixes, cells, strict=True):
            header, rows = _describe_bins(binning)
            metadata = {"header": header | {"name": prefix + header["name"]}}
            variables.append(Variable(metadata, [rows[index] for index in indices.tolist()]))
        elements = build_number_variable(self.header, self.compute_values())
        return HepdataTable(self.name, self.description, variables, [elements])

    def serialize_array(self) -> tuple[bytes, str]:
        """Return the content of the ``.npy`` file, and its description."""
        array, stream = self.compute_values(), io.BytesIO()
        layout = "in the order of the values"
        if self.cells:
            array = np.column_stack([self.cells[0] + 1, self.cells[1] + 1, array])
            layout = "whose rows hold the measured and the truth bin, from 1, and the element"
        np.save(stream, array)
        return stream.getvalue(), f"{self.description} A NumPy array, {layout}."


def list_result_matrices(result: Result, values_header: dict[str, str]) -> Iterator[HepdataMatrix]:
    """Yield the total and the statistical covariance, and the smearing matrix, where they exist."""
    binnings = result.binning, result.binning
    suffix = ""
    if len(result.binning.axes) > 1:
        suffix = " Bins are numbered from 1, in the order of the table of values."
    units = f"({values_header['units']})$^2$" if "units" in values_header else ""
    yield from _list_covariances(result, binnings, units, suffix)
    if get_estimate(result).smearing is not None:
        yield HepdataMatrix(
            "smearing",
            "Smearing matrix",
            "The smearing matrix A of the regularization. Compare the unfolded values with A times "
            f"a prediction in the same units, and then omit the source sys,regularization.{suffix}",
            {"name": "A"},
            binnings,
            lambda: _mask_unmeasured_bins(result.smearing, result),
            ("Unfolded ", "Truth "),
        )


def list_joint_matrices(joined: Result) -> Iterator[HepdataMatrix]:
    """Yield the total and the statistical covariance of all parts of `joined`."""
    ranges = ", ".join(
        f"{bins[0] + 1} to {bins[-1] + 1} for {convert_tlatex_to_latex(name)}"
        for name, bins in get_part_bins(joined).items()
    )
    suffix = (
        " It includes the cross-covariance of the joined measurements, in the units of their "
        f"values. Bins are numbered in the order of the tables of values: {ranges}."
    )
    return _list_covariances(joined, (joined.binning.size,) * 2, "", suffix)


def _list_covariances(
    result: Result, bins: tuple[Bins, Bins], units: str, suffix: str
) -> Iterator[HepdataMatrix]:
    header = build_header("Covariance", units)
    if result.uncertainties:
        yield HepdataMatrix(
            "covariance",
            "Covariance",
            f"The total covariance of the unfolded values.{suffix}",
            header,
            bins,
            lambda: _mask_unmeasured_bins(result.cov, result),
            is_optional=False,
        )
    if "data" in get_estimate(result).sources:
        yield HepdataMatrix(
            "statistical",
            "Statistical covariance",
            f"The covariance from the statistics of the data, the source stat,data.{suffix}",
            header,
            bins,
            lambda: _mask_unmeasured_bins(result.uncertainties["data"], result),
        )


def _mask_unmeasured_bins(matrix: Array, result: Result) -> Array:
    is_measured = ~np.isnan(result.values.ravel())
    return np.where(np.outer(is_measured, is_measured), matrix, np.nan)


def build_response_matrix(response: Response) -> HepdataMatrix:
    """Return the nonzero elements of P[measured, truth]."""
    rows, columns, values = list_cells(response.simulation.matrix)
    return HepdataMatrix(
        "response",
        "Response matrix",
        "The probability P that an entry of a truth bin is found in a measured bin, including the "
        "efficiency. Elements that are zero are omitted. P times the truth counts, divided by the "
        "acceptance, gives the measured counts without backgrounds. Bins in several dimensions are "
        "numbered from 1, in the order of the tables of the acceptance and the efficiency.",
        {"name": "Probability"},
        (response.measured_binning, response.truth_binning),
        lambda: values,
        ("Measured ", "Truth "),
        (rows, columns),
    )


def build_response_tables(response: Response) -> dict[str, HepdataTable]:
    """Return the efficiency and the acceptance by kind. They define the bins of the response."""
    return {
        name.lower(): HepdataTable(
            name,
            description,
            build_axis_variables(binning),
            [build_number_variable({"name": name}, values)],
        )
        for name, description, binning, values in (
            (
                "Efficiency",
                "The simulated fraction of each truth bin that is found in any measured bin.",
                response.truth_binning,
                response.efficiency,
            ),
            (
                "Acceptance",
                "The simulated fraction of each measured bin that is not fake.",
                response.measured_binning,
                response.acceptance,
            ),
        )
    }


def _get_bin_count(bins: Bins) -> int:
    return bins if isinstance(bins, int) else bins.size


def _describe_bins(bins: Bins) -> tuple[dict[str, str], list[str]]:
    """Return the header and the YAML of `bins`: their edges on one axis, or their numbers."""
    if isinstance(bins, int) or len(bins.axes) > 1:
        return {"name": "Bin"}, [f"value: {index + 1}" for index in range(_get_bin_count(bins))]
    ((metadata, rows),) = build_axis_variables(bins)
    return metadata["header"], rows
