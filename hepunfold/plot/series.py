"""Plots of values over the bins of any binning: a main and a lower panel for each slice."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import matplotlib as mpl
import mplhep
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.patches import StepPatch
from matplotlib.ticker import MaxNLocator

from hepunfold.binning import Binning
from hepunfold.linalg import safe_divide
from hepunfold.plot.axis_layout import AxisLayout, build_layouts
from hepunfold.plot.figure import (
    REFERENCE_LINE_STYLE,
    ArtistsByLabel,
    AxesLike,
    Drawn,
    Style,
    get_font_scale,
    get_line_style,
    list_user_axes,
)
from hepunfold.plot.labels import format_label
from hepunfold.plot.panel_grid import (
    add_legend,
    add_panel_title,
    compute_required_height,
    prepare_axes_pairs,
    scale_y_range,
)
from hepunfold.typing import Array

LINE_BAND_OPACITY = 0.22  # three overlapping bands remain distinguishable
BAND_SUFFIX = " (uncertainty)"  # of the key in `Drawn.artists` of the band around a line
MAX_LARGE_MARKER_COUNT = 60  # more markers of the full size would overlap
MAX_VECTOR_BIN_COUNT = 1000  # more markers are rasterized, as each adds about 400 bytes to an SVG
MAX_MPLHEP_BIN_COUNT = 200  # see `_draw_steps`
# The default y scale is logarithmic if the positive values span more than this factor, and are
# more than this many times as numerous as the negative ones, which that scale cannot show.
LOG_SCALE_VALUE_RATIO = 300
LOG_SCALE_POSITIVE_COUNT_RATIO = 9
LOG_SCALE_PEAK_RATIO = 10  # on a shared linear scale, a panel with lower values is unreadable
MIN_STACK_FRACTION = 0.03  # a logarithmic axis extends to this fraction of a stack
HATCH = "/////"
MIN_LOG_LIMIT_RATIO = 1e-12  # keeps rounding errors from extending a logarithmic axis


class _ValueRange(NamedTuple):
    """The drawn values, and those with their errors, as [series or limit, interval]."""

    centers: Array
    extremes: Array


@dataclass(frozen=True, eq=False)
class Series:
    """A value for each flat bin; bins with NaN are omitted.

    `errors` is one symmetric row, or the two rows down and up; a line has them as a translucent
    band. Without `color`, the series takes the next color and line style of the cycle.
    The layers of a stack are listed from the top, and their errors down are their heights.
    """

    label: str
    values: Array
    errors: Array | None = None
    kind: Literal["points", "line", "band", "stack", "hatch"] = "line"
    color: str | None = None

    def divide_by(self, reference: Array) -> Series:
        """Return the ratio to `reference`, with NaN where that is zero."""
        errors = (
            None if self.errors is None else safe_divide(self.errors, np.abs(reference), np.nan)
        )
        return replace(self, values=safe_divide(self.values, reference, np.nan), errors=errors)


@dataclass(frozen=True, eq=False)
class Panel:
    """The series of one panel and the settings of its y axis.

    Attributes
    ----------
    reference_level
        The y value of a horizontal line, on which the y range is centered.
    max_half_range
        The largest distance of the y limits from `reference_level`.
    log
        Whether the y scale is logarithmic; None decides by the range of the values.
    """

    series: Sequence[Series]
    ylabel: str
    reference_level: float | None = None
    max_half_range: float = np.inf
    log: bool | None = False


def draw_series(
    binning: Binning,
    series: Sequence[Series],
    *,
    ax: AxesLike | None = None,
    ylabel: str = "",
    reference_level: float | None = None,
    log: bool | None = False,
    lower_panel: Panel | None = None,
) -> Drawn:
    """Draw `series` in one panel for each slice of `binning`, each above `lower_panel` if given.

    `ax` is None, a figure, axes for each slice, or pairs of them if there is a lower panel.
    A single axes shows all slices against the flat bin index.
    """
    layouts = build_layouts(binning, single_panel=len(list_user_axes(ax)) == 1)
    return draw_panels(layouts, Panel(series, ylabel, reference_level, log=log), lower_panel, ax)


def draw_panels(
    layouts: Sequence[AxisLayout], main_panel: Panel, lower_panel: Panel | None, ax: AxesLike | None
) -> Drawn:
    """Draw `main_panel` for each layout, above any `lower_panel`.

    Layouts share their y scales, unless they have their own y titles and differ in their names.
    """
    scale_keys = [layout.ylabel and layout.name for layout in layouts]
    figure, axes_pairs = prepare_axes_pairs(
        ax, len(layouts), lower_panel is not None, shares_scale=len(set(scale_keys)) == 1
    )
    artists: ArtistsByLabel = defaultdict(list)
    main_ranges, lower_ranges = [], []
    for layout, (main_axes, lower_axes) in zip(layouts, axes_pairs, strict=True):
        panel = replace(main_panel, ylabel=layout.ylabel or main_panel.ylabel)
        main_ranges.append(_draw_panel(main_axes, layout, panel, artists))
        layout.label_flow_bins(main_axes)
        if layout.title:
            add_panel_title(main_axes, layout.title)
        if lower_panel and lower_axes:
            lower_ranges.append(_draw_panel(lower_axes, layout, lower_panel, artists))
            main_axes.tick_params(labelbottom=False)
        layout.label_x_axis(lower_axes or main_axes)

    all_main_axes, handles = [pair[0] for pair in axes_pairs], _list_legend_handles(artists)
    legend_row_count = add_legend(
        figure, all_main_axes, handles, layouts[0].title, force_inset=bool(list_user_axes(ax))
    )
    for key in dict.fromkeys(scale_keys):
        indices = [index for index, other_key in enumerate(scale_keys) if other_key == key]
        ranges, factor = [main_ranges[index] for index in indices], 1.0
        for index in indices:
            _set_y_range(all_main_axes[index], main_panel, ranges)
            maxima = np.fmax.reduce(main_ranges[index].extremes)
            row_count = None if index else legend_row_count
            height = compute_required_height(
                all_main_axes[index], layouts[index], maxima, row_count
            )
            factor = max(factor, height)
        limits = all_main_axes[indices[0]].get_ylim()
        for index in indices:
            scale_y_range(all_main_axes[index], limits, factor)
    for _, lower_axes in axes_pairs:
        if lower_panel and lower_axes:
            _set_y_range(lower_axes, lower_panel, lower_ranges)
    return Drawn(figure, [axes for pair in axes_pairs for axes in pair if axes], dict(artists))


def _draw_panel(
    axes: Axes, layout: AxisLayout, panel: Panel, artists: ArtistsByLabel
) -> _ValueRange:
    """Draw `panel` for the bins of `layout`, and append its artists to `artists`."""
    if panel.reference_level is not None:
        axes.axhline(panel.reference_level, zorder=1.5, **REFERENCE_LINE_STYLE)
    point_series = [series for series in panel.series if series.kind == "points"]
    cycled_series = [series for series in panel.series if series.color is None]
    central_values, extreme_values = [], []
    for series in panel.series:
        values, errors = layout.select_values(series.values), None
        if series.errors is not None:
            errors = np.broadcast_to(layout.select_values(series.errors), (2, values.size))
        style = {"color": series.color}
        if series.color is None:
            style = get_line_style(cycled_series.index(series))

        artist: Artist | ErrorbarContainer
        if series.kind == "line":
            artist = _draw_steps(axes, layout.edges, values, style)
            if errors is not None:
                band = _draw_band(axes, layout.edges, values, errors, style)
                band.set(alpha=LINE_BAND_OPACITY, zorder=0.9)
                artists[series.label + BAND_SUFFIX].append(band)
        elif series.kind == "band":
            assert errors is not None
            artist = _draw_band(axes, layout.edges, values, errors, style)
        elif series.kind in ("stack", "hatch"):
            assert errors is not None
            artist = _draw_band(axes, layout.edges, values, errors, style)
            if series.kind == "hatch":
                artist.set(facecolor="none", hatch=HATCH, hatchcolor=series.color, zorder=2)
            else:
                artist.set(zorder=0.4)
                errors = None  # its lower edge is not an extreme value
        else:
            # The markers of several series are equally spaced within each bin.
            fraction = (point_series.index(series) + 1) / (len(point_series) + 1)
            x = layout.edges[:-1] + fraction * np.diff(layout.edges)
            artist = _draw_points(axes, x, values, errors, style)
        artists[series.label].append(artist)
        if series.kind == "stack":  # a negligible component must not extend a logarithmic axis
            top = layout.select_values(
                next(item for item in panel.series if item.kind == "stack").values
            )
            values = np.maximum(values, MIN_STACK_FRACTION * top)
        central_values.append(values)
        extreme_values += [values] if errors is None else [values - errors[0], values + errors[1]]
    label_location: Literal["top", "center"] = "top" if panel.reference_level is None else "center"
    axes.set_ylabel(format_label(panel.ylabel), loc=label_location)
    layout.set_x_range(axes)
    return _ValueRange(np.array(central_values), np.array(extreme_values))


def _draw_steps(axes: Axes, edges: Array, values: Array, style: Style) -> Artist:
    style = style | {"lw": 1.5 * get_font_scale()}
    if values.size > MAX_MPLHEP_BIN_COUNT:
        # mplhep calls add_patch, which takes 0.1 ms a bin for limits that are set afterwards.
        style |= {"baseline": None, "fill": False}
        return axes.add_artist(StepPatch(values, edges, **style))
    options: Style = {"yerr": False, "edges": False, "flow": "none"}
    return mplhep.histplot(values, edges, ax=axes, **options, **style)[0].stairs


def _draw_band(axes: Axes, edges: Array, values: Array, errors: Array, style: Style) -> Artist:
    centers = np.where(np.isnan(errors[0]), np.nan, values)
    lower, upper = np.repeat([centers - errors[0], centers + errors[1]], 2, axis=1)
    x = np.repeat(edges, 2)[1:-1]
    return axes.fill_between(x, lower, upper, color=style["color"], linewidth=0, zorder=0.8)


def _draw_points(
    axes: Axes, x: Array, values: Array, errors: Array | None, style: Style
) -> ErrorbarContainer:
    marker_size, line_width = (1.8, 0.7) if values.size > MAX_LARGE_MARKER_COUNT else (4, 1.2)
    return axes.errorbar(
        x,
        values,
        yerr=None if errors is None else np.maximum(errors, 0),
        fmt="o",
        color=style["color"],
        markersize=marker_size * get_font_scale(),
        elinewidth=line_width * get_font_scale(),
        zorder=3,
        rasterized=values.size > MAX_VECTOR_BIN_COUNT,
    )


def _set_y_range(axes: Axes, panel: Panel, ranges: Sequence[_ValueRange]) -> None:
    """Set a y scale and limits for all `ranges`; autoscaling does not suit step curves."""
    central_values, extreme_values = (np.hstack(arrays) for arrays in zip(*ranges, strict=True))
    finite_values = extreme_values[np.isfinite(extreme_values)]
    if not finite_values.any():
        return
    positive_values = central_values[central_values > 0]
    is_logarithmic = _needs_log_scale(ranges) if panel.log is None else panel.log
    if is_logarithmic and positive_values.size:
        high = finite_values.max()
        axes.set_yscale("log")
        axes.set_ylim(max(positive_values.min() / 3, high * MIN_LOG_LIMIT_RATIO), high * 3)
    elif panel.reference_level is None:
        low, high = min(finite_values.min(), 0), max(finite_values.max(), 0)
        axes.set_ylim(1.1 * low, high + 0.1 * (high - low))
        # Mathtext is slow, and only the power of ten of very small or large values needs it.
        min_power, max_power = mpl.rcParams["axes.formatter.limits"]
        is_plain = 10.0 ** (min_power + 2) < max(high, -low) < 10.0 ** (max_power - 1)
        axes.ticklabel_format(axis="y", useMathText=not is_plain)
    else:
        max_deviation = np.abs(finite_values - panel.reference_level).max()
        half_range = min(1.2 * max_deviation, panel.max_half_range) or 0.1
        axes.set_ylim(panel.reference_level - half_range, panel.reference_level + half_range)
        axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))
        axes.ticklabel_format(axis="y", useOffset=False)


def _needs_log_scale(ranges: Sequence[_ValueRange]) -> bool:
    # The first series is the measurement, whose range decides.
    values = np.concatenate([item.centers[0] for item in ranges])
    positive_values = values[values > 0]
    peaks = [peak for item in ranges if (peak := np.fmax.reduce(item.centers[0])) > 0]
    return bool(
        positive_values.size > LOG_SCALE_POSITIVE_COUNT_RATIO * np.sum(values < 0)
        and (
            positive_values.max() > LOG_SCALE_VALUE_RATIO * positive_values.min()
            or max(peaks) > LOG_SCALE_PEAK_RATIO * min(peaks)
        )
    )


def _list_legend_handles(artists: ArtistsByLabel) -> dict[str, Any]:
    """Return the handle of each label. A tuple of handles overlays a line on its band."""
    band_keys = {key + BAND_SUFFIX for key in artists}
    return {
        key: (bands[0], items[0]) if (bands := artists.get(key + BAND_SUFFIX)) else items[0]
        for key, items in artists.items()
        if key and key not in band_keys
    }
