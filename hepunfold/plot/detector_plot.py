"""The comparison of the data with the stacked signal, fakes and backgrounds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from hepunfold.errors import InputError
from hepunfold.methods.detector_level import ExpectedData, predict_after_fit, predict_before_fit
from hepunfold.plot.axis_layout import build_named_layouts
from hepunfold.plot.figure import COLORS, AxesLike, Drawn, list_user_axes
from hepunfold.plot.series import Panel, Series, draw_panels
from hepunfold.plot.spectrum_plot import MAX_RATIO_HALF_RANGE
from hepunfold.problem import Channel, Dataset
from hepunfold.problem.channel import concatenate_channels, find_channel_index
from hepunfold.result import Result
from hepunfold.result.titles import split_axis_label
from hepunfold.statistics import ONE_SIGMA
from hepunfold.typing import Array, DataLike

if TYPE_CHECKING:
    from hepunfold.unfolder import Unfolder

SIGNAL_COLOR, FAKES_COLOR = COLORS[0], COLORS[6]
BACKGROUND_COLORS = COLORS[2], COLORS[1], COLORS[3], COLORS[5], COLORS[4], "#94a4a2"
SIGNAL, FAKES, DATA, UNCERTAINTY = "Signal", "Fakes", "Data", "Uncertainty"
MIN_FRACTION = 1e-9  # a component below this fraction of every bin is a rounding error


def detector_level(
    unfolder: Unfolder,
    data: DataLike | Dataset,
    result: Result | None = None,
    *,
    cov: DataLike | None = None,
    channel: str | None = None,
    normalize: bool | None = None,
    density: bool = False,
    ylabel: str | None = None,
    log: bool | None = None,
    ax: AxesLike | None = None,
) -> Drawn:
    """Draw the data over the stacked signal, fakes and backgrounds, and their ratio.

    Each channel and control region has a panel for each of its slices. The hatched band is the
    uncertainty of the stack. The error bars of unweighted data are Garwood intervals.

    Parameters
    ----------
    unfolder, data, cov
        The unfolder, and the arguments of its ``unfold``.
    result
        The result of `data`, for the comparison after the fit. The stack then adds up to
        ``result.folded``, and the backgrounds have their fitted rates and nuisance parameters. By
        default the stack is the nominal simulation.
    channel
        The only channel to draw.
    normalize
        Before the fit, whether to scale the signal and the fakes to the data minus the backgrounds.
        By default they are scaled if they differ by more than a factor of 1.5. The legend shows
        the factor.
    density
        Divide by the bin widths.
    ylabel
        The title of the y axis.
    log
        Whether the y scale is logarithmic. By default, it is for a steep spectrum.
    ax
        None for a new figure, an empty figure, or axes for each panel or for each channel.
    """
    if not isinstance(result, Result | None):
        raise InputError(f"result must be a Result or None, not a {type(result).__name__}.")
    dataset = unfolder.read(data, cov)
    problem = unfolder.get_problem(dataset)
    if result is None:
        # The shape correction is derived from the data, so it is a part of the fit.
        expected = predict_before_fit(replace(problem, shape=None), dataset, normalize)
    else:
        expected = predict_after_fit(problem, dataset, result)

    channels, bins = problem.channels, slice(None)
    if channel is not None:
        channels = (channels[find_channel_index(channels, channel)],)
        bins = channels[0].bin_slice
    binnings = {item.name or "": item.binning for item in channels}
    layouts = build_named_layouts(binnings, len(list_user_axes(ax)))

    total = expected.total[bins]
    points = Series(
        DATA, dataset.values[bins], _compute_data_errors(dataset)[..., bins], "points", "black"
    )
    stack = _build_stack(expected, bins)
    bands = []
    if expected.errors is not None and expected.errors.any():
        band_label = f"{'Pre-fit' if result is None else 'Post-fit'} uncertainty"
        bands.append(Series(band_label, total, expected.errors[bins], "hatch", "0.25"))
    ratios = [item.divide_by(total) for item in (*bands, points)]
    series = [points, *stack, *bands]
    if density:
        volumes = concatenate_channels(item.binning.volumes for item in channels)
        series = [item.divide_by(volumes) for item in series]
    drawn = draw_panels(
        layouts,
        Panel(series, ylabel or _format_ylabel(channels, density), log=log),
        Panel(ratios, "Data / pred.", 1.0, MAX_RATIO_HALF_RANGE),
        ax,
    )
    # The keys of the artists do not depend on the factor and the stage that the legend shows.
    key_by_label = {band.label: UNCERTAINTY for band in bands} | {_label_signal(expected): SIGNAL}
    artists = {key_by_label.get(label, label): items for label, items in drawn.artists.items()}
    return replace(drawn, artists=artists)


def _format_ylabel(channels: Sequence[Channel], density: bool) -> str:
    if not density:
        return "Entries / bin"
    units = {tuple(split_axis_label(axis)[1] for axis in item.binning.axes) for item in channels}
    first_units, *other_units = units
    has_one_unit = not other_units and len(first_units) == 1 and first_units[0].isalpha()
    return f"Entries / {first_units[0] if has_one_unit else 'bin size'}"


def _build_stack(expected: ExpectedData, bins: slice) -> list[Series]:
    """Return the components from the top to the bottom: signal, fakes, and backgrounds by yield."""
    yields = {name: np.abs(values[bins]).sum() for name, values in expected.backgrounds.items()}
    names = sorted(filter(yields.get, yields), key=yields.__getitem__, reverse=True)
    backgrounds = [
        (
            f"{name} (background)" if name in (SIGNAL, FAKES, DATA, UNCERTAINTY) else name,
            expected.backgrounds[name],
        )
        for name in names
    ]
    if len(backgrounds) > (color_count := len(BACKGROUND_COLORS)):
        others = [values for _, values in backgrounds[color_count - 1 :]]
        backgrounds[color_count - 1 :] = [(f"{len(others)} others", np.sum(others, axis=0))]
    components = [
        (_label_signal(expected), expected.signal, SIGNAL_COLOR),
        (FAKES, expected.fakes, FAKES_COLOR),
        *((*item, color) for item, color in zip(backgrounds, BACKGROUND_COLORS, strict=False)),
    ]
    stack, top = [], np.zeros_like(expected.total[bins])
    for label, values, color in reversed(components):
        if np.any(np.abs(values[bins]) > MIN_FRACTION * np.abs(expected.total[bins])):
            top = top + values[bins]
            stack.append(Series(label, top, np.outer([1, 0], values[bins]), "stack", color))
    return stack[::-1]


def _label_signal(expected: ExpectedData) -> str:
    scale = expected.signal_scale
    return SIGNAL if scale == 1 else f"{SIGNAL} \N{MULTIPLICATION SIGN} {scale:.3g}"


def _compute_data_errors(data: Dataset) -> Array:
    """Return the errors down and up: Garwood's for counts, and otherwise the standard deviation."""
    from scipy.special import gammaincinv

    counts, tail = data.values, (1 - ONE_SIGMA) / 2
    if not (np.array_equal(counts, data.variances) and np.array_equal(counts, np.rint(counts))):
        return np.sqrt(data.variances)
    lower = np.where(counts > 0, gammaincinv(np.maximum(counts, 1), tail), 0)
    return np.array([counts - lower, gammaincinv(counts + 1, 1 - tail) - counts])
