"""Read the varied inputs of one systematic, and resolve them to arrays."""

import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from hepunfold.errors import InputError, check_choice
from hepunfold.inputs import is_numpy_histogram, read_bins
from hepunfold.linalg import safe_divide
from hepunfold.matrices import add_matrices, compute_row_sums, scale_columns
from hepunfold.problem.channel import find_channel_index
from hepunfold.problem.noise_fraction import Sums, read_sample_variances
from hepunfold.problem.problem import Problem
from hepunfold.problem.variation import Variation
from hepunfold.response import MigrationCounts, Response
from hepunfold.systematics import Scale, Systematic, read_scale_changes
from hepunfold.typing import Array, HistogramLike

UP, DOWN = 0, 1  # indices into a list of variations


@dataclass(eq=False)
class VariationBuilder:
    """The varied inputs of all systematics with one name.

    The keys are a channel index, or a background name and a channel index; in `scales`, the name
    None is the signal. Each list holds the up and the down variation, or only the up variation;
    in `scales`, it holds the (up, down) changes that apply, whose factors are multiplied.
    """

    name: str
    responses: Sequence[Response]
    problem: Problem
    simulations: dict[int, list[MigrationCounts]] = field(default_factory=dict)
    data: dict[int, list[Sums]] = field(default_factory=dict)
    backgrounds: dict[tuple[str, int], list[Sums]] = field(default_factory=dict)
    scales: dict[tuple[str | None, int], list[tuple[float, float]]] = field(default_factory=dict)

    @property
    def has_inputs(self) -> bool:
        """Whether any input is varied."""
        return bool(self.simulations or self.data or self.backgrounds or self.scales)

    def read_inputs(self, systematic: Systematic, only_channel: int | None) -> None:
        """Add the inputs of `systematic`, which is restricted to the channel `only_channel`."""
        for index, source in self._split_by_channel(systematic.response, only_channel):
            self._insert(self.simulations, index, self._read_responses(source, index))
        for index, source in self._split_by_channel(systematic.data, only_channel):
            self._insert(self.data, index, self._read_histograms(source, index, "data"))
        for index, sources in self._split_by_channel(systematic.background, only_channel):
            for background_name, source in self._split_by_background(sources):
                variations = self._read_histograms(source, index, "background")
                self._insert(self.backgrounds, (background_name, index), variations)
        if isinstance(systematic.scale, Mapping):
            self._read_scales(systematic.scale, only_channel)
        elif systematic.scale is not None:
            self._read_scales({"signal": systematic.scale}, only_channel)

    def build_variations(self) -> tuple[Variation, ...]:
        """Return the up and the down variation, or only up if it defines the down variation."""
        inputs: list[Sized] = [*self.simulations.values()]
        inputs += [*self.data.values(), *self.backgrounds.values()]
        changes = (pair for pairs in self.scales.values() for pair in pairs)
        is_asymmetric = any(up != -down for up, down in changes)
        direction_count = 2 if is_asymmetric else max(map(len, inputs), default=2)
        return tuple(map(self._build_variation, range(direction_count)))

    def _insert[Key, Value](self, inputs: dict[Key, Value], key: Key, value: Value) -> None:
        if key in inputs:
            raise InputError(f"The systematic {self.name!r} is given twice. Rename or remove one.")
        inputs[key] = value

    def _split_by_channel(
        self, argument: object, only_channel: int | None
    ) -> Iterator[tuple[int, object]]:
        channel_names = list(self.problem.channel_names)
        if argument is None:
            return
        if only_channel is not None or not channel_names:
            yield only_channel or 0, argument
        elif isinstance(argument, Mapping):
            for channel_name, source in argument.items():
                yield find_channel_index(self.problem.channels, channel_name), source
        else:
            raise InputError(f"Key the systematic {self.name!r} by channel: {channel_names}.")

    def _split_by_background(self, argument: object) -> Iterator[tuple[str, object]]:
        background_names = list(self.problem.backgrounds)
        if isinstance(argument, Mapping):
            for background_name, source in argument.items():
                check_choice("background", background_name, background_names)
                yield background_name, source
        elif len(background_names) == 1:
            yield background_names[0], argument
        else:
            raise InputError(
                f"The systematic {self.name!r} must specify which background it varies, as "
                f"{{name: variation}}. The unfolder has {background_names or 'none'}."
            )

    def _read_responses(self, argument: object, channel_index: int) -> list[MigrationCounts]:
        nominal = self.responses[channel_index]
        shape = nominal.measured_binning.shape + nominal.truth_binning.shape
        description = f"The variation {self.name!r} of the response"
        return [
            _read_varied_response(source, nominal, description)
            for source in _split_up_down(argument, shape)
        ]

    def _read_histograms(self, argument: object, channel_index: int, role: str) -> list[Sums]:
        binning = self.problem.channels[channel_index].binning
        description = f"variation {self.name!r} of the {role}"
        histograms = (
            read_bins(source, binning, description, "measured")
            for source in _split_up_down(argument, binning.shape)
        )
        return [
            Sums(values, read_sample_variances(values, variances))
            for values, variances in histograms
        ]

    def _read_scales(self, scale: Mapping[str, Scale], only_channel: int | None) -> None:
        problem = self.problem
        changes_by_key: dict[tuple[str | None, int], list[tuple[float, float]]] = {}
        for target, uncertainty in scale.items():
            check_choice(
                "target of scale", target, ["signal", *problem.backgrounds, *problem.channel_names]
            )
            background_name = target if target in problem.backgrounds else None
            changes = read_scale_changes(self.name, uncertainty, is_signal=background_name is None)
            for index, channel in enumerate(problem.channels):
                is_targeted = target == channel.name or target not in problem.channel_names
                if is_targeted and only_channel in (None, index):
                    changes_by_key.setdefault((background_name, index), []).append(changes)
        for key, values in changes_by_key.items():
            self._insert(self.scales, key, values)

    def _build_variation(self, direction: int) -> Variation:
        """Return the `UP` or `DOWN` variation. A missing down input reflects the up input."""
        simulations = {
            index: variations[direction]
            if direction < len(variations)
            else _reflect_counts(variations[UP], self.problem.channels[index].simulation)
            for index, variations in self.simulations.items()
        }
        # The nominal data are not known yet, so `Problem.compute_data_shift` reflects them.
        symmetrized_channels = tuple(
            index for index, variations in self.data.items() if direction >= len(variations)
        )
        data = {
            index: variations[UP if index in symmetrized_channels else direction]
            for index, variations in self.data.items()
        }
        backgrounds, background_variances = self._build_backgrounds(direction)
        signal_scale = np.ones(self.problem.measured_bin_count if self.scales else 0)
        for (name, index), changes in self.scales.items():
            scaled_values = signal_scale
            if name is not None:
                nominal_values = self.problem.backgrounds[name].values
                scaled_values = backgrounds.setdefault(name, nominal_values.copy())
            factor = math.prod(1 + pair[direction] for pair in changes)
            bins = self.problem.channels[index].bin_slice
            scaled_values[bins] *= factor
            if name in background_variances:
                background_variances[name][bins] *= factor**2
        return Variation(
            simulations,
            backgrounds,
            {index: histogram.values for index, histogram in data.items()},
            signal_scale if self.scales else 1.0,
            symmetrized_channels,
            background_variances,
            {index: histogram.variances for index, histogram in data.items()},
        )

    def _build_backgrounds(self, direction: int) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the values and the variances of the varied backgrounds."""
        values_by_name: dict[str, Array] = {}
        variances_by_name: dict[str, Array] = {}
        for (name, index), variations in self.backgrounds.items():
            nominal, bins = self.problem.backgrounds[name], self.problem.channels[index].bin_slice
            values = values_by_name.setdefault(name, nominal.values.copy())
            variances = variances_by_name.setdefault(name, nominal.variances.copy())
            if direction < len(variations):
                values[bins], variances[bins] = variations[direction]
            else:
                values[bins] = 2 * nominal.values[bins] - variations[UP].values
                variances[bins] = _scale_variances(variations[UP], values[bins])
        return values_by_name, variances_by_name


def _split_up_down(argument: object, shape: tuple[int, ...]) -> list[Any]:
    """Return the one or two variations in `argument`. One can be nested lists of this `shape`."""
    if not isinstance(argument, tuple | list) or is_numpy_histogram(argument):
        return [argument]
    nested_shape, element = [], argument
    while isinstance(element, tuple | list | np.ndarray) and len(element):
        nested_shape.append(len(element))
        element = element[0]
    if isinstance(element, Real) and (len(nested_shape) == 1 or tuple(nested_shape) == shape):
        return [argument]
    if len(argument) not in (1, 2):
        raise InputError(
            f"A variation is one histogram or (up, down), not {len(argument)} of them. For more, "
            "use Systematic.from_envelope or Systematic.from_replicas."
        )
    return list(argument)


def _read_varied_response(
    source: Response | HistogramLike, nominal_response: Response, description: str
) -> MigrationCounts:
    """Return the counts of `source`, with the nominal values for whatever it does not specify."""
    response = source if isinstance(source, Response) else nominal_response.like(source)
    if not response.same_bins(nominal_response):
        raise InputError(f"{description} is {response}, but the nominal one is {nominal_response}.")
    nominal_response.measured_binning.check_axis_names(response.measured_binning.axes, description)
    nominal_response.truth_binning.check_axis_names(response.truth_binning.axes, description)
    varied, nominal = response.simulation, nominal_response.simulation
    if not varied.has_matched_entries:
        raise InputError(f"{description} is empty. Fill it or omit it.")
    if not response.has_simulated_truth:
        varied = varied.replace_components(
            counts=scale_columns(varied.counts, nominal.truth), misses=varied.misses * nominal.truth
        )
    nominal_totals, varied_totals = nominal_response.specified_totals, response.specified_totals
    # Misses in the flow bins make each matrix define its own truth, as in TUnfold. Without any, the
    # sums of a varied matrix can only mean a varied efficiency.
    if "truth" not in nominal_totals and nominal.misses.any():
        varied_totals = (*varied_totals, "truth")
    varied = varied.inherit_nominal_totals(nominal, nominal_totals, varied_totals, description)
    return _fill_empty_truth_bins(varied, nominal)


def _fill_empty_truth_bins(varied: MigrationCounts, nominal: MigrationCounts) -> MigrationCounts:
    """Use the nominal probabilities in the truth bins where `varied` has no entries."""
    is_empty = (varied.truth == 0) & (nominal.truth != 0)
    if not is_empty.any():
        return varied
    size_ratio = safe_divide(varied.truth.sum(), nominal.truth.sum())
    return varied.replace_components(
        counts=add_matrices(
            scale_columns(varied.counts, ~is_empty),
            scale_columns(nominal.counts, size_ratio * is_empty),
        ),
        misses=np.where(is_empty, size_ratio * nominal.misses, varied.misses),
    )


def _reflect_counts(varied: MigrationCounts, nominal: MigrationCounts) -> MigrationCounts:
    """Reflect the probabilities and the ratio of fakes to matched entries about the nominal."""
    nominal, varied = nominal.align_with(replace(varied))  # the copy takes the cached arrays
    counts = add_matrices(2 * nominal.counts, scale_columns(varied.matrix, -nominal.truth))
    misses = 2 * nominal.misses - safe_divide(varied.misses, varied.truth) * nominal.truth
    nominal_fake_ratio = safe_divide(nominal.fakes, nominal.matched_measured)
    varied_fake_ratio = safe_divide(varied.fakes, varied.matched_measured)
    fakes = (2 * nominal_fake_ratio - varied_fake_ratio) * compute_row_sums(counts)
    reflected = nominal.replace_components(
        counts=counts, misses=misses, fakes=fakes, out_of_range_counts=0.0
    )
    original = Sums(varied.sumw, read_sample_variances(varied.sumw, varied.sumw2))
    reflected = reflected.replace_cells(reflected.sumw, _scale_variances(original, reflected.sumw))
    return replace(reflected, sub_bins=None)


def _scale_variances(original: Sums, values: Array) -> Array:
    """Return the variances that give `values` the effective entries of `original`."""
    return original.variances * safe_divide(values, original.values, fill=1) ** 2
