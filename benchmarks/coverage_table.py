"""Print the table of docs/coverage.md: python -m benchmarks.coverage_table [--toys N] ..."""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import batched, cycle, product
from multiprocessing import get_context

import numpy as np

import hepunfold as hu
from tests.cases.coverage import DISTORTIONS, measure_coverage

METHODS = (
    *("npu", "fbu", "profile", "invert", "ibu"),
    *("svd", "tikhonov", "gp", "wiener_svd", "ids", "bin_by_bin"),
)
EVENT_COUNTS = 1, 10, 1000, 1_000_000
NAMED_CASES = (
    "simulation as small as the data",
    "weighted events",
    "30% fakes and a background",
    "systematics",
    "nearly diagonal, fully efficient",
    "ill-conditioned",
)
ROWS = (*product(EVENT_COUNTS, DISTORTIONS), *zip(NAMED_CASES, cycle(DISTORTIONS)))


def measure_cell(toy_count, row, method):
    """Return the pooled coverage, the largest mean pull of a sum, and the failed toys."""
    case, distortion = row
    if (case, method) == ("systematics", "ids"):
        return np.nan, np.nan, 0  # ids needs the same bins on both sides
    with warnings.catch_warnings(action="ignore", category=hu.UnfoldingWarning):
        study = measure_coverage(case, method, toy_count, distortion=distortion)
    largest_pull = np.abs([study.total_pull_mean, *study.pair_pull_mean]).max()
    return study.pooled_coverage, largest_pull, study.failures


def format_row(row, cells):
    case, distortion = row
    name = case if isinstance(case, str) else f"{case:,} per bin"
    texts = [
        f"{100 * coverage:.0f} ({pull:.1f})".replace("nan (nan)", "-")
        for coverage, pull, _ in cells
    ]
    failure_count = sum(failures for *_, failures in cells)
    return f"| {name} | {distortion} | {' | '.join(texts)} | {failure_count} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toys", type=int, default=150)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    columns = ["problem", "truth", *(f"`{name}`" for name in arguments.methods), "failed toys"]
    print(f"| {' | '.join(columns)} |", "| --- " * len(columns) + "|", sep="\n")
    jobs = zip(*product(ROWS, arguments.methods), strict=True)
    with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as executor:
        cells = executor.map(partial(measure_cell, arguments.toys), *jobs)
        cells_by_row = batched(cells, len(arguments.methods), strict=True)
        for row, row_cells in zip(ROWS, cells_by_row, strict=True):
            print(format_row(row, row_cells), flush=True)


if __name__ == "__main__":
    main()
