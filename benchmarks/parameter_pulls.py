"""The pulls of `fit_parameters` in toys whose truth differs from the simulation."""

from tests.cases.parameter_fits import PULL_CASES


def print_pull_table():
    print("| toys | mean pull | pull width, target 0.9 to 1.1 |\n| --- | --- | --- |")
    for description, (toys, toy_count, seed) in PULL_CASES.items():
        pulls, _ = toys.measure_pulls(toy_count, seed)
        cells = (
            ", ".join(f"{value:z.2f}" for value in row) for row in (pulls.mean(0), pulls.std(0))
        )
        print(f"| {toy_count} with {description} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print_pull_table()
