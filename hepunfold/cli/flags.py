"""The flags of ``hepunfold unfold``, and their conversion to a configuration."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from hepunfold.errors import InputError, check_choice
from hepunfold.inputs import split_path
from hepunfold.methods import METHODS, get_method_class

# The metavar and help string of each flag, by its parameter name.
type FlagTable = dict[str, tuple[str, str]]

RESPONSE_FLAGS: FlagTable = {
    "truth": ("F:K", "All simulated truth entries."),
    "misses": ("F:K", "The truth entries that are not in the matrix."),
    "efficiency": ("F:K", "The measured fraction of each truth bin."),
    "measured": ("F:K", "All simulated measured entries."),
    "fakes": ("F:K", "The measured entries that are not in the matrix."),
    "acceptance": ("F:K", "The matched fraction of each measured bin."),
    "truth_axes": ("AXES", "Names or indices, if the truth axes are not last: x, or 0,1."),
    "variations": ("AXIS", "The category axis of systematic variations."),
}
BOOLEAN_RESPONSE_FLAGS: FlagTable = {
    "probabilities": ("", "The response is P[measured, truth], efficiency included."),
    "effective_area": ("", "Like --probabilities, but columns may sum above 1."),
}
ANALYSIS_FLAGS: FlagTable = {
    "unfolder": ("F", "A saved Unfolder, instead of --response."),
    "truth_binning": ("BINS", "Coarser truth edges, as 0,10,50, or the F:K of a TUnfoldBinning."),
    "measured_binning": ("BINS", "Like --truth-binning, for the measured bins."),
    "cov": ("F:K", "The covariance of the data."),
    "free_rates": ("NAMES", "Backgrounds whose normalization is fitted freely, as top,qcd."),
    "experiment": ("TEXT", "The label of the figures, as 'CMS Preliminary, 13 TeV'."),
    "seed": ("N", "The random seed. [default: 0]"),
}
BINNING_LIMIT_FLAGS: FlagTable = {
    "min_purity": ("X", "Implies --optimize-binning. [default: 0.5]"),
    "max_relative_error": ("X", "Implies --optimize-binning. [default: 0.1]"),
}
SHARED_OPTION_FLAGS: FlagTable = {
    "response_errors": ("CHOICE", "full, cells or none. [default: full]"),
    "fake_model": ("CHOICE", "share, bin or subtract. [default: share]"),
    "shape_correction": (
        "BOOL",
        "Correct for the simulated shape inside truth bins. [default: true for npu, fbu, profile]",
    ),
    "max_unexpected": ("X", "The maximum fraction of the data in bins with zero expectation."),
    "prune_threshold": ("X", "Omit systematics below this fraction of the statistical error."),
}
REPEATABLE_FLAGS: FlagTable = {
    "background": ("[NAME=]F:K", "Counts that do not scale with the signal."),
    "systematic": (
        "NAME=F:K|X",
        "A varied response (twice for up and down; * is a wildcard), or a scale: 2% or 9%,-5%.",
    ),
    "uncertainty": (
        "NAME=F:K|X",
        "A shift of the unfolded bins (twice for up and down), or a fraction of their values.",
    ),
    "combine": ("NAME=HOW", "How a family of variations combines: envelope, replicas, quadrature."),
    "smooth": ("NAME", "Smooth the noisy variations of this systematic."),
    "select": ("AXIS=LABEL", "Select a category of the response."),
    "prediction": ("[NAME=]F:K", "Truth counts, a HEPData table or a YODA object to compare with."),
    "study": ("NAME", "A study to run, such as closure."),
}

FIGURE_SUFFIXES = ".pdf", ".png", ".svg"
# The figures other than the spectrum, which a name such as "jets.prefit.pdf" selects.
NAMED_FIGURE_KINDS = "detector_level", "prefit", "uncertainties", "correlation", "migration"
OUTPUT_KIND_BY_SUFFIX = {
    ".root": "result",
    ".csv": "csv",
    ".json": "json",
    ".html": "report",
    ".tex": "latex",
    **dict.fromkeys(FIGURE_SUFFIXES, "plot"),
}
FLAG_NAME_BY_CONFIG_KEY = {
    "migration": "response",
    "predictions": "prediction",
    "studies": "study",
    "systematics": "systematic",
    "uncertainties": "uncertainty",
}
SCALE_PATTERN = r"[-+\d.eE%, ]+"  # distinguishes --systematic lumi=2% from a path
_METHOD_FLAGS_KEY = "hepunfold.method_flags"


def list_method_options(method: str) -> list[str]:
    """Return the names of the options of `method` that can be specified as strings."""
    return [name for name in get_method_class(method).get_option_names() if name != "executor"]


def build_common_flags() -> list[click.Parameter]:
    """Return the flags that do not depend on the method."""

    def build_flags(table: FlagTable, **settings: Any) -> list[click.Parameter]:
        return [
            click.Option([_format_flag(name)], metavar=metavar, help=help_text, **settings)
            for name, (metavar, help_text) in table.items()
        ]

    response_help = "A migration matrix, a RooUnfoldResponse or a saved Response."
    flow_help = "Unfold the flow bins too; with truth, only those of the truth axes."
    asimov_help = "Unfold the expected data of the simulated truth, or of this truth histogram."
    optimize_help = "Merge truth bins to meet limits on their purity and statistical error."
    output_help = (
        "A .root file, or .csv, .json, .html, .tex, .pdf, .png or .svg. A figure is the spectrum, "
        f"or as in x.prefit.pdf one of {', '.join(NAMED_FIGURE_KINDS)}. May be repeated."
    )
    return [
        click.Option(["--response", "migration"], metavar="F:K", help=response_help),
        click.Option(["--data"], metavar="F:K", help="The histogram to unfold."),
        click.Option(
            ["--asimov"], is_flag=False, flag_value="true", metavar="[F:K]", help=asimov_help
        ),
        click.Option(["--method"], metavar="M", help=f"{', '.join(METHODS)}. [default: npu]"),
        click.Option(["-o", "--output"], metavar="FILE", multiple=True, help=output_help),
        click.Option(["--hepdata"], metavar="DIR", help="Write a HEPData submission."),
        click.Option(["--histfactory"], metavar="FILE", help="Write the likelihood for pyhf."),
        click.Option(["--save-unfolder"], metavar="F", help="Save the trained unfolder."),
        *build_flags(RESPONSE_FLAGS),
        click.Option(
            ["--flow"], is_flag=False, flag_value="true", metavar="[truth]", help=flow_help
        ),
        *build_flags(BOOLEAN_RESPONSE_FLAGS, is_flag=True, default=None),
        *build_flags(ANALYSIS_FLAGS),
        click.Option(["--optimize-binning"], is_flag=True, default=None, help=optimize_help),
        *build_flags(BINNING_LIMIT_FLAGS),
        *build_flags(REPEATABLE_FLAGS, multiple=True),
        *build_flags(SHARED_OPTION_FLAGS),
    ]


class UnfoldCommand(click.Command):
    """A command with an additional flag for each option of each method."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Create the method flags that `args` require, then parse `args`."""
        common_flags = {flag for parameter in self.params for flag in parameter.opts}
        common_names = {parameter.name for parameter in self.params}
        ctx.meta[_METHOD_FLAGS_KEY] = [
            flag
            for name, methods in _discover_method_options(args, common_flags).items()
            if name not in common_names
            for flag in _build_option_flags(name, methods)
        ]
        return super().parse_args(ctx, args)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        """Return the common flags and the method flags that `parse_args` created."""
        return [*super().get_params(ctx), *ctx.meta.get(_METHOD_FLAGS_KEY, ())]


def _discover_method_options(args: list[str], common_flags: set[str]) -> dict[str, list[str]]:
    """Return the methods that accept each option, for as many methods as `args` require.

    Importing a method can be slow, so the search starts with a method that `args` name and stops
    once every flag is resolved. A help flag is never resolved, so it loads all methods.
    """
    tokens = [token for argument in args for token in argument.split("=", 1)]
    unresolved_flags = {token for token in tokens if token.startswith("--") or token == "-h"}
    unresolved_flags -= common_flags
    methods_by_option = defaultdict(list)
    for method in sorted(METHODS, key=lambda name: name not in tokens):
        if not unresolved_flags:
            break
        for name in list_method_options(method):
            methods_by_option[name].append(method)
            unresolved_flags -= {_format_flag(name), _format_flag(f"no_{name}")}
    return methods_by_option


def _build_option_flags(name: str, methods: list[str]) -> list[click.Parameter]:
    """Return the flag of a method option, and its ``--no-`` form if it is boolean."""
    flag, help_text = _format_flag(name), f"An option of {', '.join(methods)}."
    type_by_option = {field.name: field.type for field in fields(get_method_class(methods[0]))}
    if type_by_option.get(name) not in (bool, bool | None):
        return [click.Option([flag], metavar="VALUE", help=help_text)]
    negated_flag = _format_flag(f"no_{name}")
    return [
        click.Option([flag], is_flag=False, flag_value="true", metavar="[BOOL]", help=help_text),
        click.Option([negated_flag], is_flag=True, default=None, help=f"Equals {flag} false."),
    ]


def convert_flags_to_config(flag_values: dict[str, Any]) -> dict[str, Any]:
    """Arrange the parsed flags like the YAML document of ``hepunfold run``."""
    remaining_flags = {
        name: value for name, value in flag_values.items() if value not in (None, ())
    }

    def pop_flags(*names: str) -> dict[str, Any]:
        return {name: remaining_flags.pop(name) for name in names if name in remaining_flags}

    if ("migration" in remaining_flags) == ("unfolder" in remaining_flags):
        raise InputError("Specify either --response or --unfolder.")
    if not remaining_flags.keys() & {"data", "asimov"}:
        raise InputError("Specify --data, or --asimov for the expected uncertainties.")
    config = pop_flags("data", "asimov", "optimize_binning", *ANALYSIS_FLAGS)
    if binning_limits := pop_flags(*BINNING_LIMIT_FLAGS):
        config["optimize_binning"] = binning_limits
    response = pop_flags("migration", "flow", *RESPONSE_FLAGS, *BOOLEAN_RESPONSE_FLAGS)
    if selection := _group_by_name("select", remaining_flags.pop("select", ())):
        response["select"] = selection
    config["response"] = response or None
    config["background"] = _parse_named_paths("background", remaining_flags.pop("background", ()))
    config["systematics"] = _parse_systematics(
        *(remaining_flags.pop(name, ()) for name in ("systematic", "combine", "smooth"))
    )
    if uncertainties := _parse_uncertainties(remaining_flags.pop("uncertainty", ())):
        config["result"] = {"uncertainties": uncertainties}
    config["predictions"] = _parse_named_paths("prediction", remaining_flags.pop("prediction", ()))
    config["studies"] = list(remaining_flags.pop("study", ()))
    config["outputs"] = {
        **pop_flags("hepdata", "histfactory"),
        "unfolder": remaining_flags.pop("save_unfolder", None),
        **_parse_outputs(remaining_flags.pop("output", ())),
    }
    config["method"] = remaining_flags.pop("method", None)
    # Only method options remain. Of these, only a --no- flag has the value True.
    config["options"] = {
        name.removeprefix("no_"): "false" if value is True else value
        for name, value in remaining_flags.items()
    }
    return config


def find_flag_for_key_path(key_path: tuple[str | int, ...]) -> str:
    """Return the flag from which `convert_flags_to_config` took the value at `key_path`."""
    # The schema inserts a sample index and a union tag below "response".
    section, *subkeys = (str(key) for key in key_path if key not in (0, "stored"))
    if section == "systematics" and subkeys[1:2] == ["combine"]:
        return _format_flag("combine")
    has_subkey_flags = section in ("response", "options", "result", "optimize_binning")
    key = subkeys[0] if has_subkey_flags and subkeys else section
    return _format_flag(FLAG_NAME_BY_CONFIG_KEY.get(key, key))


def _parse_named_paths(flag_name: str, values: Iterable[str]) -> dict[str, str]:
    """Return the paths by name. Paths of the same name are numbered."""
    return {
        name if len(paths) == 1 else f"{name}{number}": path
        for name, paths in _group_by_name(flag_name, values, flag_name).items()
        for number, path in enumerate(paths, 1)
    }


def _parse_systematics(
    values: Iterable[str], combinations: Iterable[str], smoothed_names: Iterable[str]
) -> dict[str, dict[str, Any]]:
    systematics: dict[str, dict[str, Any]] = {
        name: {"scale": ",".join(variations)}
        if all(re.fullmatch(SCALE_PATTERN, variation) for variation in variations)
        else {"response": variations}
        for name, variations in _group_by_name("systematic", values).items()
    }
    for name, words in _group_by_name("combine", combinations).items():
        systematics.setdefault(name, {})["combine"] = ",".join(words)
    for name in smoothed_names:
        systematics.setdefault(name, {})["smooth"] = "true"
    return systematics


def _parse_uncertainties(values: Iterable[str]) -> dict[str, dict[str, Any]]:
    return {
        name: {"relative": shifts}
        if len(shifts) == 1 and re.fullmatch(SCALE_PATTERN, shifts[0])
        else {"shift": shifts}
        for name, shifts in _group_by_name("uncertainty", values).items()
    }


def _parse_outputs(paths: Iterable[str]) -> dict[str, str]:
    """Return the paths by the kind of output that their suffixes select."""
    path_by_kind: dict[str, str] = {}
    for path in paths:
        suffix = Path(split_path(path)[0]).suffix.lower() or ".root"
        check_choice("output suffix", suffix, OUTPUT_KIND_BY_SUFFIX)
        kind, figure_kind = OUTPUT_KIND_BY_SUFFIX[suffix], Path(Path(path).stem).suffix[1:].lower()
        if kind == "plot" and figure_kind in NAMED_FIGURE_KINDS:
            kind = figure_kind
        if path_by_kind.setdefault(kind, path) != path:
            raise InputError(
                f"-o names two {kind} outputs, {path_by_kind[kind]!r} and {path!r}. Remove one."
            )
    return path_by_kind


def _group_by_name(
    flag_name: str, values: Iterable[str], default_name: str = ""
) -> dict[str, list[str]]:
    """Group the ``NAME=VALUE`` arguments of a repeatable flag by NAME."""
    values_by_name = defaultdict(list)
    for argument in values:
        name, separator, value = argument.partition("=")
        # An equals sign can also be part of a file name or of a key.
        if separator and ":" not in name and not os.path.isfile(split_path(argument)[0]):
            values_by_name[name].append(value)
        elif default_name:
            values_by_name[default_name].append(argument)
        else:
            metavar, _ = REPEATABLE_FLAGS[flag_name]
            raise InputError(f"Write {_format_flag(flag_name)} as {metavar}, not {argument!r}.")
    return dict(values_by_name)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
