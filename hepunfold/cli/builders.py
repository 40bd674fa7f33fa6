"""Build binnings, histograms and responses from their configurations."""

import logging
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, cast

import numpy as np

import hepunfold as hu
from hepunfold.binning import Axis, Binning
from hepunfold.cli.dry_run import fill_response, fill_spectrum, is_dry_run
from hepunfold.cli.input_schema import (
    AxisConfig,
    BinningConfig,
    HistogramConfig,
    InputConfig,
    SampleConfig,
    StoredHistogramConfig,
    StoredResponseConfig,
    TreeHistogramConfig,
    TreeInputConfig,
    TreeResponseConfig,
)
from hepunfold.errors import InputError
from hepunfold.inputs.converters import read_counts, read_filled_cells
from hepunfold.outputs.store import is_saved_object
from hepunfold.progress import report_progress
from hepunfold.typing import HistogramLike

_logger = logging.getLogger(__name__)


def load_object[Saved](path: str, expected_type: type[Saved]) -> Saved:
    """Load the object at `path`; raise an `InputError` unless it has `expected_type`."""
    saved_object = hu.load(path)
    if not isinstance(saved_object, expected_type):
        raise InputError(
            f"{path!r} contains a saved {type(saved_object).__name__}, but a "
            f"{expected_type.__name__} is required. `hepunfold inspect` lists the file's contents."
        )
    return saved_object


def build_binning(config: BinningConfig | None, flow: bool = False) -> Binning | None:
    """Return the measured or the truth binning, or None if none is configured."""
    if config is None:
        return None
    named_axes = list(config.axes.items())
    if config.tunfold:
        binning = hu.read_binning(config.tunfold)
    elif slice_edges := named_axes[-1][1].slices:
        (outer_name, outer_config), (inner_name, inner_config) = named_axes
        outer_axis = _build_axis(outer_name, outer_config)
        binning = Binning.sliced(outer_axis, slice_edges, name=inner_name, label=inner_config.label)
    else:
        binning = Binning(tuple(_build_axis(name, axis) for name, axis in named_axes), flow)
    if config.mask:
        binning = binning.masked(*config.mask)
    if config.merge:
        binning = binning.merged(*config.merge)
    return binning


def _build_axis(name: str, config: AxisConfig) -> Axis:
    if config.bins and config.range:
        edges = Axis.from_edges(np.linspace(*config.range, config.bins + 1)).edges
        return Axis(edges, "regular", name, config.label)
    assert config.edges is not None  # the schema requires edges, bins or slices
    return Axis(Axis.from_edges(config.edges).edges, "variable", name, config.label)


def build_histogram(config: HistogramConfig, binning: Binning, role: str) -> HistogramLike:
    """Read a histogram, or fill it on `binning`. `role` identifies it in messages."""
    if isinstance(config, TreeHistogramConfig):
        _check_required_keys(config, role, "files", "values")
        fill_options = config.model_dump(exclude={"files", "scale"}, exclude_none=True)
        with report_progress(f"Filling the {role}"):
            return fill_spectrum(binning, config.files, **fill_options) * config.scale
    return read_stored_histogram(config, role)


def read_stored_histogram(config: StoredHistogramConfig, role: str) -> HistogramLike:
    """Read a histogram, select its categories, and scale it."""
    if is_saved_object(config.histogram):
        return load_object(config.histogram, hu.Spectrum) * config.scale
    selection = {config.variations: "nominal"} if config.variations else {}
    selection |= resolve_selection(config, config.histogram)
    histogram = hu.select(config.histogram, **selection) if selection else config.histogram
    return scale_histogram(histogram, config.scale, role)


def scale_histogram(source: HistogramLike, factor: float, role: str) -> HistogramLike:
    """Multiply the contents of `source` by `factor`, and its variances by the square."""
    if factor == 1:
        return source
    histogram = read_counts(source, role)
    scaled = replace(histogram, sumw=histogram.sumw * factor, sumw2=histogram.variances * factor**2)
    return cast(HistogramLike, scaled)  # every reader also accepts the internal Histogram


def resolve_selection(
    config: StoredHistogramConfig | StoredResponseConfig, path: str
) -> dict[str, Any]:
    """Return ``config.select`` with its strings converted to the category labels at `path`.

    This is needed for integer categories, as a configuration contains only strings.
    """
    axes = read_filled_cells(path, "histogram").axes if config.select else ()
    labels = {(axis.name, str(label)): label for axis in axes for label in axis.categories}

    def resolve_choice(axis_name: str, choice: str | list[str] | dict[str, float]) -> object:
        if isinstance(choice, str):
            return labels.get((axis_name, choice), choice)
        factors = choice if isinstance(choice, dict) else dict.fromkeys(choice, 1.0)
        factor_by_label = {
            resolve_choice(axis_name, label): factor for label, factor in factors.items()
        }
        # A single unscaled label is passed as such, since it can be the wildcard "*".
        is_single_label = list(factor_by_label.values()) == [1]
        return next(iter(factor_by_label)) if is_single_label else factor_by_label

    return {name: resolve_choice(name, choice) for name, choice in config.select.items()}


def build_response(
    samples: Sequence[SampleConfig], measured_binning: Binning | None, truth_binning: Binning | None
) -> hu.Response:
    """Read or fill each sample, and return their sum weighted by their scales."""

    def build_scaled_sample(config: SampleConfig) -> hu.Response:
        if isinstance(config, TreeResponseConfig):
            response = _fill_response(config, measured_binning, truth_binning)
        else:
            response = _read_response(config, measured_binning, truth_binning)
        return response if config.scale == 1 else response * config.scale

    return reduce(operator.add, map(build_scaled_sample, samples))


def build_varied_response(
    samples: Sequence[SampleConfig],
    nominal_samples: Sequence[SampleConfig],
    nominal_response: hu.Response,
) -> hu.Response:
    """Build a variation with the nominal binnings, and defaults from the nominal samples."""
    if len(samples) == 1 and isinstance(samples[0], TreeResponseConfig) and not samples[0].files:
        samples = [samples[0]] * len(nominal_samples)  # the expressions apply to every sample
    if len(samples) == len(nominal_samples):
        completed_samples = list(map(inherit_nominal_keys, samples, nominal_samples, strict=True))
    else:
        completed_samples = [_inherit_common_keys(sample, nominal_samples) for sample in samples]
    response = build_response(
        completed_samples, nominal_response.measured_binning, nominal_response.truth_binning
    )
    has_trees = any(isinstance(item, TreeResponseConfig) for item in (*samples, *nominal_samples))
    # Real counts would be rejected as inconsistent with the counts of a placeholder.
    return nominal_response if has_trees and is_dry_run.get() else response


def _inherit_common_keys(
    sample: SampleConfig, nominal_samples: Sequence[SampleConfig]
) -> SampleConfig:
    """Complete a sample that corresponds to no single nominal sample. These must then agree."""
    first, *others = (inherit_nominal_keys(sample, nominal) for nominal in nominal_samples)
    if keys := [key for key, value in first if any(getattr(item, key) != value for item in others)]:
        raise InputError(
            f"The {len(nominal_samples)} nominal samples differ in {keys}, so a variation with "
            "another number of samples cannot inherit them. Specify these keys in each of its "
            "samples, or list one sample for each nominal sample under 'up' and 'down'."
        )
    return first


def inherit_nominal_keys[Config: InputConfig](variation: Config, nominal: InputConfig) -> Config:
    """Copy keys that `variation` omits from `nominal`, if both are the same kind of input.

    An input from trees inherits every key. A stored input inherits its scale and matrix layout.
    """
    if type(variation) is not type(nominal):
        if nominal.scale != 1 and "scale" not in variation.model_fields_set:
            raise InputError(
                f"The nominal input has scale={nominal.scale}, and only one of it and its "
                "variation is filled from trees. Specify the scale of the variation."
            )
        return variation
    keys = nominal.model_fields_set - variation.model_fields_set - {"variations"}
    if isinstance(nominal, StoredResponseConfig) and (
        nominal.probabilities or nominal.effective_area
    ):
        # With probabilities, `truth` is not a total of the matrix, only the initial spectrum.
        keys &= {"scale", "truth_axes", "probabilities", "effective_area", "truth"}
    elif not isinstance(nominal, TreeInputConfig):
        keys &= {"scale", "truth_axes"}
    update = {key: getattr(nominal, key) for key in keys}
    if isinstance(nominal, StoredResponseConfig) and isinstance(variation, StoredResponseConfig):
        update |= _inherit_summed_axes(variation, nominal)
    return variation.model_copy(update=update)


def _inherit_summed_axes(
    variation: StoredResponseConfig, nominal: StoredResponseConfig
) -> dict[str, object]:
    """Return a ``select`` that also sums the numeric axes that are summed in the nominal matrix."""
    names = {name for name, choice in nominal.select.items() if choice == "*"}
    if not names - variation.select.keys() or is_saved_object(variation.migration):
        return {}
    axes = read_filled_cells(variation.migration, "variation").axes
    summed = {axis.name: "*" for axis in axes if axis.name in names and axis.kind != "category"}
    return {"select": summed | variation.select} if summed else {}


def _fill_response(
    config: TreeResponseConfig, measured_binning: Binning | None, truth_binning: Binning | None
) -> hu.Response:
    _check_required_keys(config, "response", "files", "measured", "truth")
    if measured_binning is None or truth_binning is None:
        raise InputError(
            "Filling from trees requires binning, or both truth_binning and measured_binning."
        )
    fill_options = config.model_dump(exclude={"files", "scale", "flow"}, exclude_none=True)
    with report_progress("Filling the response"):
        return fill_response(measured_binning, truth_binning, config.files, **fill_options)


def _read_response(
    config: StoredResponseConfig, measured_binning: Binning | None, truth_binning: Binning | None
) -> hu.Response:
    _logger.info("Reading %s", config.migration)
    if config.probabilities or config.effective_area:
        _check_allowed_keys(
            config, "matrix of probabilities", "probabilities", "effective_area", "truth"
        )
        response = hu.Response.from_matrix(
            config.migration, truth=config.truth, effective_area=config.effective_area
        )
    elif is_saved_object(config.migration):
        _check_allowed_keys(config, "saved response", "truth_axes")
        response = load_object(config.migration, hu.Response)
    else:
        # pydantic would warn about the integers in truth_axes, which is declared as strings.
        options = config.model_dump(exclude={"scale"}, exclude_defaults=True, warnings=False)
        options["select"] = resolve_selection(config, config.migration)
        return hu.Response(
            **options, measured_binning=measured_binning, truth_binning=truth_binning
        )
    if measured_binning or truth_binning:
        return response.rebin(measured_binning, truth_binning)
    return response


def _check_allowed_keys(config: StoredResponseConfig, description: str, *keys: str) -> None:
    if unused_keys := sorted(config.model_fields_set - {"migration", "scale", *keys}):
        raise InputError(
            f"The {description} {config.migration!r} is self-contained: remove {unused_keys}."
        )


def _check_required_keys(config: TreeInputConfig, role: str, *keys: str) -> None:
    if missing_keys := [key for key in keys if not getattr(config, key)]:
        raise InputError(f"Filling the {role} from trees requires {' and '.join(missing_keys)}.")
