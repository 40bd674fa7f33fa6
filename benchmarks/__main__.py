"""Time hepunfold beside reference implementations, and print Markdown tables."""

import argparse
import subprocess
import sys
from importlib import import_module

MANUAL_MODULES = [
    "posterior",
    "narrow_bins",
    "profile_fit",
    "classical",
    "filling",
    "bias_overhead",
    "ratios",
]
MODULES = [*MANUAL_MODULES, "scaling", "large", "large_classical", "derived"]
HEADER = "| job | hepunfold | reference | its time | ratio | target |"


def format_number(value):
    return f"{float(f'{value:.3g}'):,g}"


def format_timing(timing):
    is_short = timing.seconds < 1
    text = f"{format_number(timing.seconds * (1e3 if is_short else 1))} {'ms' if is_short else 's'}"
    if timing.peak_megabytes:
        text += f", {timing.peak_megabytes:,.0f} MB"
    if timing.note:
        text += f" ({timing.note})"
    return f"over {text}" if timing.timed_out else text


def format_target(text, is_met):
    return text if is_met else f"{text} **missed**"


def run_reference(benchmark, timing):
    """Return the reference's name, time and ratio as cells, and a list with any target."""
    try:
        reference = benchmark.time_reference()
    except ImportError:
        return [benchmark.reference_name, "not installed", ""], []
    ratio = reference.seconds / timing.seconds
    ratio_text = ("over " if reference.timed_out else "") + format_number(ratio)
    cells = [benchmark.reference_name, format_timing(reference), ratio_text]
    if benchmark.target is None:
        return cells, []
    target_text = f"{benchmark.target:.2g}" if benchmark.target < 1 else f"{benchmark.target:g}"
    return cells, [format_target(target_text, ratio >= benchmark.target)]


def run_benchmark(benchmark, with_reference):
    """Return the cells of one row."""
    timing = benchmark.time_hepunfold()
    reference_cells, targets = ["", "", ""], []
    if with_reference and benchmark.time_reference:
        reference_cells, targets = run_reference(benchmark, timing)
    if limit := benchmark.max_seconds:
        targets.append(format_target(f"{limit:g} s", timing.seconds <= limit))
    if limit := benchmark.max_megabytes:
        targets.append(format_target(f"{limit:,g} MB", timing.peak_megabytes <= limit))
    return [benchmark.name, format_timing(timing), *reference_cells, ", ".join(targets)]


def print_table(module_name, with_reference, name_filter):
    print(f"\n{HEADER}\n" + "| --- " * 6 + "|")
    for benchmark in import_module(f"benchmarks.{module_name}").list_benchmarks():
        if all(word in benchmark.name for word in name_filter.split()):
            print(f"| {' | '.join(run_benchmark(benchmark, with_reference))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "modules", nargs="*", choices=MODULES, help="default: all but scaling and the large ones"
    )
    parser.add_argument("--no-references", action="store_true", help="time hepunfold only")
    parser.add_argument("-k", default="", metavar="WORDS", help="only jobs with all these words")
    arguments = parser.parse_args()
    module_names = arguments.modules or MANUAL_MODULES
    if len(module_names) == 1:
        return print_table(module_names[0], not arguments.no_references, arguments.k)
    # One process for each module, so that its threads and memory do not affect the next one.
    command = [sys.executable, "-m", "benchmarks", *["--no-references"] * arguments.no_references]
    return max(subprocess.call([*command, "-k", arguments.k, name]) for name in module_names)


if __name__ == "__main__":
    sys.exit(main())
