"""Read the backgrounds and the systematics of OmniFold, and apply a variation to its inputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError, check_choice
from hepunfold.events.event_sample import EventSample, EventsLike
from hepunfold.families import QUADRATURE
from hepunfold.ratios.events import FeatureSchema, Sample, SimulatedEvents, read_weights
from hepunfold.systematics import Systematic, find_direction_pairs, read_scale_changes
from hepunfold.typing import Array, Record

UNNAMED_BACKGROUND = "background"
TRAINING_SOURCES = "smoothing", "ensemble"  # with the sources that every method reserves


class SampleVariation(NamedTuple):
    """The varied events and weights of the data or of a background. None is the nominal value."""

    events: Array | None = None
    weights: Array | None = None

    def apply(self, nominal: Sample, name: str) -> Sample:
        """Return the varied sample. `name` identifies it in error messages."""
        events = nominal.events if self.events is None else self.events
        if self.weights is not None:
            return Sample(events, read_weights(self.weights, len(events), name))
        if len(events) == len(nominal.events):
            return Sample(events, nominal.weights)
        if (nominal.weights != 1).any():
            raise InputError(
                f"The varied {name} has {len(events)} events, so it cannot inherit the weights of "
                f"the {len(nominal.events)} nominal events. Pass weight."
            )
        return Sample(events, np.ones(len(events)))


@dataclass(frozen=True, eq=False)
class InputVariation:
    """One direction, or one member, of a systematic.

    Attributes
    ----------
    simulated, backgrounds
        The varied simulation and all backgrounds. They share unchanged arrays with the nominal.
    signal_scale
        The factor on the expected signal, by which the unfolded weights are divided.
    """

    simulated: SimulatedEvents
    backgrounds: Mapping[str, Sample]
    data: SampleVariation
    signal_scale: float

    def build_observed(self, nominal_data: Sample) -> Sample:
        """Return the varied data, followed by the varied backgrounds with negated weights."""
        return subtract_backgrounds(self.data.apply(nominal_data, "data"), self.backgrounds)

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "simulated": self.simulated.to_record(),
            "backgrounds": {name: list(sample) for name, sample in self.backgrounds.items()},
            "data": list(self.data),
            "signal_scale": self.signal_scale,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(
            SimulatedEvents.from_record(record["simulated"]),
            {name: Sample(*arrays) for name, arrays in record["backgrounds"].items()},
            SampleVariation(*record["data"]),
            record["signal_scale"],
        )


@dataclass(frozen=True, eq=False)
class EventSystematic[Variation]:
    """A systematic's variations: one, up and down, or the members of a family with `combine`."""

    name: str
    group: str | None
    combine: str | None
    variations: list[Variation]

    def replace_variations[Other](self, variations: Iterable[Other]) -> EventSystematic[Other]:
        """Return the same systematic with other `variations`, such as their results."""
        return EventSystematic(self.name, self.group, self.combine, list(variations))

    def to_record(self, serialize: Callable[[Variation], Record]) -> Record:
        """Return the record for `hepunfold.save`. `serialize` converts each variation."""
        variations = list(map(serialize, self.variations))
        return {
            "name": self.name,
            "group": self.group,
            "combine": self.combine,
            "variations": variations,
        }

    @classmethod
    def from_record(cls, record: Record, deserialize: Callable[[Record], Variation]) -> Self:
        """Invert `to_record`."""
        variations = list(map(deserialize, record["variations"]))
        return cls(record["name"], record["group"], record["combine"], variations)


def read_backgrounds(
    background: EventsLike | Mapping[str, EventSample] | None,
    weight: ArrayLike | None,
    features: FeatureSchema,
) -> dict[str, Sample]:
    """Return the backgrounds by name. Events of weight zero are retained for the variations."""
    if background is None or (isinstance(background, Mapping) and not background):
        if weight is not None:
            raise InputError("background_weight requires background, which is None.")
        return {}
    samples: Iterable[object] = background.values() if isinstance(background, Mapping) else []
    if not any(isinstance(sample, EventSample) for sample in samples):
        return {UNNAMED_BACKGROUND: read_whole_sample(background, weight, features, "background")}
    if weight is not None:
        raise InputError("Named backgrounds have their own weights. Remove background_weight.")
    assert isinstance(background, Mapping)
    backgrounds = {}
    for name, sample in background.items():
        events, weights = _read_sample_variation(sample, features, f"background {name!r}")
        if events is None or name == "signal":
            raise InputError(f"The background {name!r} needs measured, and a name but 'signal'.")
        backgrounds[name] = read_whole_sample(events, weights, features, f"background {name!r}")
    return backgrounds


def read_whole_sample(
    events: object, weight: ArrayLike | None, features: FeatureSchema, name: str
) -> Sample:
    """Return measured events without sentinels, including those of weight zero."""
    matrix = features.read_events(cast(EventsLike, events), name)
    weights = read_weights(weight, len(matrix), name)
    features.check_no_sentinels(
        matrix[weights != 0], name, "Remove the events that were not measured."
    )
    return Sample(matrix, weights)


def subtract_backgrounds(data: Sample, backgrounds: Mapping[str, Sample]) -> Sample:
    """Return the data, followed by the backgrounds with negated weights."""
    negated = [Sample(events, -weights) for events, weights in backgrounds.values()]
    return Sample.concatenate([data, *negated])


def read_systematics(
    systematics: Systematic | Iterable[Systematic],
    simulated: SimulatedEvents,
    backgrounds: Mapping[str, Sample],
) -> list[EventSystematic[InputVariation]]:
    """Validate `systematics`, and resolve them to varied inputs."""
    resolved: list[EventSystematic[InputVariation]] = []
    for systematic in systematics if isinstance(systematics, Iterable) else [systematics]:
        if not isinstance(systematic, Systematic):
            raise InputError(f"systematics must hold hu.Systematic objects, not {systematic!r}.")
        name, group = systematic.name, systematic.group
        with name_systematic_in_errors(name):
            variations = _read_variations(systematic, simulated, backgrounds)
        if systematic.combine == QUADRATURE:
            resolved += [
                EventSystematic(f"{name}_{index}", group or name, None, [variation])
                for index, variation in enumerate(variations)
            ]
        else:
            resolved.append(EventSystematic(name, group, systematic.combine, variations))
    names = [*TRAINING_SOURCES, *(systematic.name for systematic in resolved)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"There is already a source {name!r}. Rename the systematic.")
    one_sided_names = [item.name for item in resolved if len(item.variations) == 1]
    for _, up, down in find_direction_pairs(one_sided_names):
        raise InputError(
            f"{up!r} and {down!r} would be two independent systematics. If they are the directions "
            "of one, pass them as (up, down). Otherwise rename one."
        )
    return resolved


@contextmanager
def name_systematic_in_errors(name: str) -> Iterator[None]:
    """Prefix the message of an `InputError` with the `name` of a systematic."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In the systematic {name!r}: {error}") from error


def _read_variations(
    systematic: Systematic, simulated: SimulatedEvents, backgrounds: Mapping[str, Sample]
) -> list[InputVariation]:
    responses, data = _list_samples(systematic.response), _list_samples(systematic.data)
    varied_backgrounds = _list_background_samples(systematic.background, backgrounds)
    counts = {len(samples) for samples in (responses, data, *varied_backgrounds.values())} - {0}
    if len(counts) > 1 or (max(counts, default=0) > 2 and not systematic.combine):
        raise InputError(
            f"The inputs have {sorted(counts)} variations. Each needs one, or each (up, down)."
        )
    if not counts and systematic.scale is None:
        raise InputError("Nothing is varied. Pass response, background, data or scale.")
    if systematic.combine and counts == {1}:
        raise InputError(f"combine={systematic.combine!r} needs at least two variations.")
    scales = _read_scales(systematic, backgrounds)
    features, variations = simulated.measured_features, []
    for index in range(max(counts, default=2)):
        samples = dict(backgrounds)
        for name, varied_samples in varied_backgrounds.items():
            role = f"background {name!r}"
            variation = _read_sample_variation(varied_samples[index], features, role)
            samples[name] = variation.apply(samples[name], role)
        for name in scales.keys() - {"signal"}:
            events, weights = samples[name]
            samples[name] = Sample(events, weights * (1 + scales[name][index]))
        variations.append(
            InputVariation(
                simulated.replace_inputs(responses[index]) if responses else simulated,
                samples,
                _read_sample_variation(data[index], features, "data")
                if data
                else SampleVariation(),
                1 + scales["signal"][index] if "signal" in scales else 1.0,
            )
        )
    return variations


def _list_samples(argument: object) -> list[EventSample]:
    """Return the variations in an argument of `Systematic`."""
    if argument is None:
        return []
    samples: list[Any] = list(argument) if isinstance(argument, list | tuple) else [argument]
    for sample in samples:
        if not isinstance(sample, EventSample):
            raise InputError(
                "A variation for OmniFold is an hu.EventSample, such as "
                f"hu.EventSample(weight=...), not a {type(sample).__name__}."
            )
    return samples


def _list_background_samples(
    argument: object, backgrounds: Mapping[str, Sample]
) -> dict[str, list[EventSample]]:
    if argument is None:
        return {}
    if not isinstance(argument, Mapping):
        if len(backgrounds) != 1:
            raise InputError(
                "Specify the varied background as {name: variation}. The backgrounds are "
                f"{list(backgrounds)}."
            )
        argument = dict.fromkeys(backgrounds, argument)
    for name in argument:
        check_choice("background", name, backgrounds)
    return {name: _list_samples(samples) for name, samples in argument.items()}


def _read_scales(
    systematic: Systematic, backgrounds: Mapping[str, Sample]
) -> dict[str, tuple[float, float]]:
    """Return the relative changes (up, down) of the signal and of the backgrounds, by name."""
    if (scale := systematic.scale) is None:
        return {}
    changes = {}
    for target, value in scale.items() if isinstance(scale, Mapping) else [("signal", scale)]:
        check_choice("target of scale", target, ["signal", *backgrounds])
        changes[target] = read_scale_changes(systematic.name, value, is_signal=target == "signal")
    return changes


def _read_sample_variation(sample: object, features: FeatureSchema, name: str) -> SampleVariation:
    if not isinstance(sample, EventSample) or not (sample.truth is sample.observables is None):
        raise InputError(f"The {name} must be an hu.EventSample with only measured and weight.")
    weights = None if sample.weight is None else np.array(sample.weight, float)
    if sample.measured is None:
        return SampleVariation(None, weights)
    return SampleVariation(read_whole_sample(sample.measured, None, features, name).events, weights)
