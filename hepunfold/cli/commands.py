"""The click commands. Each imports its implementation lazily, to keep the start-up time short."""

import gc
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import hepunfold
from hepunfold.cli.flags import UnfoldCommand, build_common_flags
from hepunfold.cli.terminal import EXIT_STUDY_FAILED, print_message, report_errors, show_progress
from hepunfold.table import MAX_ROWS

if TYPE_CHECKING:
    from hepunfold.cli.omnifold_schema import OmniFoldConfig
    from hepunfold.cli.pipeline import Measurement
    from hepunfold.cli.schema import AnalysisConfig

_verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Log each step, also in batch jobs."
)


class _ErrorReportingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with report_errors():
            return super().invoke(ctx)


@click.group(
    "hepunfold", cls=_ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(hepunfold.__version__, prog_name="hepunfold")
def main() -> None:
    """Correct measured histograms for detector effects.

    Exit status: 0 success, 1 fit failed, 2 invalid input, 3 study failed, 130 interrupted.
    """
    # Garbage collection of the objects of imported libraries takes a tenth of a short run.
    gc.freeze()


@main.command("unfold", cls=UnfoldCommand, params=build_common_flags())
@_verbose_option
def unfold_histogram(verbose: bool, **flag_values: Any) -> None:
    """Unfold one histogram. F:K means file.root:directory/key."""
    from hepunfold.cli.configuration import load_flag_config

    _run_and_write(load_flag_config(flag_values), verbose)


@main.command("run")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output-dir", metavar="DIR", help="The base of output paths. [default: that of FILE]"
)
@click.option("--check", is_flag=True, help="Validate the file, inputs and outputs. Do not unfold.")
@_verbose_option
def run_yaml_file(file: Path, output_dir: str | None, check: bool, verbose: bool) -> None:
    """Run the analysis that a YAML file describes."""
    from hepunfold.cli.configuration import load_yaml_config
    from hepunfold.cli.schema import AnalysisConfig

    config = load_yaml_config(file, output_dir)
    if not isinstance(config, AnalysisConfig):
        _run_omnifold(config, check, verbose)
    elif check:
        _check_analysis(config, verbose)
    else:
        _run_and_write(config, verbose)
    if check:
        print_message(f"{file} is valid.")


def _run_omnifold(config: OmniFoldConfig, check: bool, verbose: bool) -> None:
    from hepunfold.cli.omnifold import check_analysis, run_analysis

    # A run is checked too, so that an error does not follow the training.
    with show_progress("Checking", verbose), warnings.catch_warnings(action="ignore"):
        check_analysis(config)
    if not check:
        with show_progress("Running", verbose):
            outcome = run_analysis(config)
        _report_outcome(*outcome)


def _run_measurements(
    config: AnalysisConfig, is_check: bool
) -> list[tuple[AnalysisConfig, Measurement]]:
    """Check the outputs, and return each configuration with its outcome. The main one is last.

    With `is_check`, the outcomes are placeholders.
    """
    from hepunfold.cli.pipeline import build_placeholder_measurement, run_analysis
    from hepunfold.cli.writers import check_outputs

    if hasattr(config, "measurements"):
        from hepunfold.cli.combination import run_combination

        return run_combination(config, is_check)
    check_outputs(config)
    return [(config, build_placeholder_measurement(config) if is_check else run_analysis(config))]


def _check_analysis(config: AnalysisConfig, verbose: bool) -> None:
    from hepunfold.cli.writers import check_output_settings

    # A warning could be about a placeholder.
    with show_progress("Checking", verbose), warnings.catch_warnings(action="ignore"):
        for item, placeholder in _run_measurements(config, is_check=True):
            check_output_settings(item, placeholder)


def _run_and_write(config: AnalysisConfig, verbose: bool) -> None:
    from hepunfold.cli.writers import write_outputs

    with show_progress("Running", verbose):
        outcomes = _run_measurements(config, is_check=False)
        output_paths = [path for outcome in outcomes for path in write_outputs(*outcome)]
        _, measurement = outcomes[-1]
        # Without an output file, the printout is the only record, so it has every bin.
        summary = measurement.format_summary(MAX_ROWS if output_paths else None)
    _report_outcome(summary, output_paths, measurement.has_failed_study)


def _report_outcome(summary: str, output_paths: list[str], has_failed_study: bool) -> None:
    print_message(summary)
    for path in output_paths:
        print_message(f"Wrote {path}")
    if has_failed_study:
        sys.exit(EXIT_STUDY_FAILED)


@main.command("inspect")
@click.argument("files", nargs=-1, required=True)
def inspect_files(files: tuple[str, ...]) -> None:
    """List the contents of ROOT files, and suggest an unfold command."""
    from hepunfold.cli.inspection import format_entries, list_entries
    from hepunfold.cli.suggestion import suggest_command

    with show_progress("Inspecting"):
        entries = [entry for file in files for entry in list_entries(file)]
        suggestion = suggest_command(entries)
    print_message(format_entries(entries))
    print_message(f"\n{suggestion}")


@main.command("merge")
@click.argument("files", nargs=-1, required=True)
@click.option("-o", "--output", required=True, metavar="FILE", help="The file for the sums.")
@click.option("--allow-identical", is_flag=True, help="Add inputs with equal contents too.")
@_verbose_option
def merge_job_outputs(
    files: tuple[str, ...], output: str, allow_identical: bool, verbose: bool
) -> None:
    """Add the responses and spectra that batch jobs saved.

    Each of FILES is file.root, for all of its saved objects, or file.root:directory.
    """
    from hepunfold.cli.merge import merge_files

    with show_progress("Merging", verbose):
        output_paths = merge_files(files, output, allow_identical)
    for path in output_paths:
        print_message(f"Wrote {path}, the sum of {len(files)}")


@main.command("demo")
@click.option(
    "-o",
    "--output",
    default="hepunfold-demo",
    show_default=True,
    type=click.Path(path_type=Path),
    help="The directory for the result and its figures.",
)
@_verbose_option
def show_demo(output: Path, verbose: bool) -> None:
    """Unfold jet widths, with Pythia as the simulation and Herwig as the data."""
    from hepunfold.cli.demo import run_demo

    with show_progress("Running the demo", verbose):
        summary = run_demo(output)
    print_message(summary)
