"""Print the table of docs/shape.md: python -m benchmarks.shape_accuracy"""

import numpy as np

from tests.cases.shape import PROBLEMS, build_inputs, measure_correction

FINE_FACTOR = 4
COLUMNS = (
    "problem",
    "uncorrected bias",
    "from the matrix alone",
    f"from {FINE_FACTOR} times finer bins",
    "RMS pull",
    "error / uncorrected error",
)


def main():
    print(f"| {' | '.join(COLUMNS)} |", "| --- " * len(COLUMNS) + "|", sep="\n")
    log_reductions = []
    for name, problem in PROBLEMS.items():
        (before, after, pulls, error_ratios), (_, fine_after, *_) = (
            np.transpose(
                [
                    measure_correction(*build_inputs(problem, factor, truth_factor))
                    for factor in (1, 2)
                ]
            )
            for truth_factor in (1, FINE_FACTOR)
        )
        log_reductions.append(np.log(before / [after, fine_after]).mean(1))
        cells = (
            f"{first:.2f}, {second:.2f}"
            for first, second in (before, after, fine_after, pulls, error_ratios)
        )
        print(f"| `{name}` | {' | '.join(cells)} |")
    coarse, fine = np.exp(np.mean(log_reductions, 0))
    print(f"| geometric mean of the reduction | | {coarse:.0f} times | {fine:.0f} times | | |")


if __name__ == "__main__":
    main()
