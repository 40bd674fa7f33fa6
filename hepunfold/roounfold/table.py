"""The table of `PrintTable`, in RooUnfold's format."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from hepunfold.linalg import compute_chi2
from hepunfold.problem import Dataset
from hepunfold.response import MigrationCounts
from hepunfold.roounfold.constants import RooUnfolding
from hepunfold.typing import Array

SEPARATOR = "=" * 79
HEADER = """\
         Train    Train     Test     Test Unfolded  Error on     Diff     Pull
  Bin    Truth Measured    Truth    Input   Output Unfolding"""
HEADER_WITHOUT_ERRORS = """\
         Train    Train     Test     Test Unfolded     Diff
  Bin    Truth Measured    Truth    Input   Output"""


def format_comparison_table(
    simulation: MigrationCounts,
    truth: Dataset,
    data: Dataset,
    unfolded: Array,
    cov: Array | None,
    *,
    has_correlations: bool,
    first_bin_number: int,
) -> str:
    """Return a row for each bin, a row of totals, and the chi-square of `unfolded` to `truth`.

    As in RooUnfold, a bin whose result or truth is 0 with no error is not compared, and counts in
    neither the bin-by-bin chi-square nor the degrees of freedom. Without `cov`, no bin counts.
    """
    spectra = simulation.truth, simulation.measured, truth.values, data.values
    has_errors = cov is not None
    errors = np.zeros_like(unfolded) if cov is None else np.sqrt(np.diag(cov))
    residuals = unfolded - truth.values
    has_truth = (truth.values != 0) | (has_errors & (truth.variances > 0))
    is_compared = has_truth & ((unfolded != 0) | (errors > 0))
    lines = [SEPARATOR, HEADER if has_errors else HEADER_WITHOUT_ERRORS, SEPARATOR]
    for index in range(max(unfolded.size, data.values.size)):
        counts = [spectrum[index] if index < spectrum.size else None for spectrum in spectra]
        line = f"{first_bin_number + index:5d}{_format_counts(counts)}"
        if index < unfolded.size:
            line += _format_comparison(
                unfolded[index],
                errors[index] if has_errors else None,
                residuals[index] if is_compared[index] else None,
            )
        lines.append(line.rstrip())

    # As in RooUnfold, the error of the total is that of the data over the overall efficiency.
    total_error = np.sqrt(data.variances.sum()) * simulation.truth.sum() / simulation.measured.sum()
    totals = _format_counts(spectrum.sum() for spectrum in spectra) + _format_comparison(
        unfolded.sum(), total_error if has_errors else None, residuals.sum()
    )

    has_pull = is_compared & (errors > 0)
    diagonal_chi2, ndf = np.sum((residuals[has_pull] / errors[has_pull]) ** 2), has_pull.sum()
    if cov is not None and has_correlations:
        chi2, _ = compute_chi2(residuals, cov)
        chi2_line = f"Chi^2/NDF={chi2:g}/{ndf} (bin-by-bin Chi^2={diagonal_chi2:g})"
    else:
        chi2_line = f"Bin-by-bin Chi^2/NDF={diagonal_chi2:g}/{ndf}"
    return "\n".join([*lines, SEPARATOR, f"{'':5}{totals}", SEPARATOR, chi2_line, ""])


def parse_table_arguments(arguments: Iterable[Any]) -> tuple[Any, Any, int]:
    """Return the stream, the truth and the error treatment of ``[stream,] [truth,] [err]``."""
    remaining = list(arguments)
    has_stream = remaining and (hasattr(remaining[0], "write") or hasattr(remaining[0], "flush"))
    stream = remaining.pop(0) if has_stream else sys.stdout
    has_error_treatment = remaining and isinstance(remaining[-1], int)
    error_treatment = remaining.pop() if has_error_treatment else RooUnfolding.kDefault
    return stream, remaining[0] if remaining else None, error_treatment


def write_to_stream(stream: Any, table: str) -> None:
    """Write `table` to a Python file object or a C++ output stream."""
    if hasattr(stream, "rdbuf"):
        stream.write(table, len(table))
        stream.flush()
    else:
        stream.write(table)


def _format_counts(counts: Iterable[float | None]) -> str:
    return "".join(f"{'':9}" if count is None else f" {count:8.0f}" for count in counts)


def _format_comparison(value: float, error: float | None, residual: float | None) -> str:
    columns = f" {value:8.1f}" + ("" if error is None else f" {error:9.1f}")
    if residual is None:
        return columns
    return f"{columns} {residual:8.1f}" + (f" {residual / error:8.1f}" if error else "")
