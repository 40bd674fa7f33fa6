"""Backgrounds: expected counts that do not scale with the signal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.errors import InputError
from hepunfold.inputs import Histogram
from hepunfold.inputs.converters import read_counts
from hepunfold.inputs.densities import check_not_density
from hepunfold.inputs.variances import check_unweighted_counts, detect_fractional_counts
from hepunfold.linalg import safe_divide
from hepunfold.problem.channel import Channel, find_channel_index
from hepunfold.typing import Array, HistogramLike

type ChannelBackgrounds = HistogramLike | Mapping[str, HistogramLike]
type BackgroundsLike = ChannelBackgrounds | Mapping[str, ChannelBackgrounds | None]

DUPLICATE_FAKES_RTOL = 1e-4  # allows for the rounding of a scaled float32 histogram


@dataclass(frozen=True, eq=False)
class Background:
    """Expected counts and their statistical variances, over the measured bins of all channels."""

    values: Array
    variances: Array
    # By channel name, the source's axes if it has bin labels and the response has none.
    labeled_binnings: dict[str | None, Binning] = field(default_factory=dict)


def read_backgrounds(
    argument: BackgroundsLike, channels: Sequence[Channel]
) -> dict[str, Background]:
    """Read the ``background`` argument of `Unfolder`. A background is 0 where it is not given."""
    bin_count = channels[-1].bin_slice.stop
    backgrounds: dict[str, Background] = {}
    for channel, sources in _split_by_channel(argument, channels):
        if sources is None:
            continue
        sources_by_name = sources if isinstance(sources, Mapping) else {"background": sources}
        for name, source in sources_by_name.items():
            histogram = read_counts(cast(HistogramLike, source), "background")
            values, variances = _read_channel_background(histogram, channel)
            check_label_order(histogram, channel, backgrounds)
            if name not in backgrounds:
                backgrounds[name] = Background(np.zeros(bin_count), np.zeros(bin_count))
            backgrounds[name].values[channel.bin_slice] = values
            backgrounds[name].variances[channel.bin_slice] = variances
            if _has_labels(histogram.axes) and not _has_labels(channel.binning.axes):
                backgrounds[name].labeled_binnings[channel.name] = Binning(histogram.axes)
    return backgrounds


def read_control_binning(argument: BackgroundsLike | None, channel_name: str) -> Binning:
    """Return the bins of a channel without a response, which are those of its first background."""
    sources = argument.get(channel_name) if isinstance(argument, Mapping) else None
    source = next(iter(sources.values()), None) if isinstance(sources, Mapping) else sources
    if source is None:
        raise InputError(
            f"The channel {channel_name!r} has no response, so its bins come from its backgrounds, "
            f"but it has none. Pass background={{{channel_name!r}: {{name: histogram}}}}."
        )
    histogram = read_counts(cast(HistogramLike, source), "background")
    return histogram.binning or Binning(histogram.axes)


def check_label_order(
    histogram: Histogram, channel: Channel, backgrounds: Mapping[str, Background]
) -> None:
    """Raise an `InputError` if labels disagree, and the response has none to define the order."""
    for name, background in backgrounds.items():
        binning = background.labeled_binnings.get(channel.name)
        if binning and _has_labels(histogram.axes) and not binning.matches(Binning(histogram.axes)):
            raise InputError(
                f"{histogram.name} and the background {name!r} have different bin labels, or "
                "another order of them, and the response has none. Label the response's bins."
            )


def _has_labels(axes: Sequence[Axis]) -> bool:
    return any(axis.bin_names for axis in axes)


def _split_by_channel(
    argument: BackgroundsLike, channels: Sequence[Channel]
) -> list[tuple[Channel, BackgroundsLike | None]]:
    if channels[0].name is None:
        return [(channels[0], argument)]
    if not isinstance(argument, Mapping):
        names = [channel.name for channel in channels]
        raise InputError(f"Key the background by channel first: {names}.")
    return [
        (channels[find_channel_index(channels, name)], sources)
        for name, sources in argument.items()
    ]


def _read_channel_background(histogram: Histogram, channel: Channel) -> tuple[Array, Array]:
    """Return the values and the variances of one background in the bins of `channel`."""
    values, variances = histogram.rebin_to(channel.binning, "measured")
    check_not_density(histogram)
    if np.isnan(variances).any():
        check_unweighted_counts(values, histogram.name, ", or pass an exact prediction as an array")
        variances = values
    if _equals_scaled_fakes(values, variances, channel):
        raise InputError(
            f"{histogram.name} is the response's fakes, which would be counted twice. "
            "Omit it from either the response or the background."
        )
    is_prediction = histogram.is_array and np.any(values != np.rint(values))
    if is_prediction or detect_fractional_counts(values, variances, histogram.name):
        variances = np.zeros_like(values)
    return values, variances


def _equals_scaled_fakes(values: Array, variances: Array, channel: Channel) -> bool:
    fakes, fake_variances = channel.simulation.fakes, channel.simulation.fake_variances
    scale = float(safe_divide(values.sum(), fakes.sum()))
    return (
        scale != 0
        and np.allclose(values, scale * fakes, rtol=DUPLICATE_FAKES_RTOL, atol=0)
        and np.allclose(variances, scale**2 * fake_variances, rtol=DUPLICATE_FAKES_RTOL, atol=0)
    )
