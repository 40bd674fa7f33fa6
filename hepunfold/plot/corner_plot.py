"""The corner plot: marginal distributions of single bins and of pairs of bins."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Transform, blended_transform_factory

from hepunfold.binning import Binning
from hepunfold.errors import InputError, check_choice
from hepunfold.inputs import read_bins
from hepunfold.plot.figure import (
    COLORS,
    ArtistsByLabel,
    AxesLike,
    Drawn,
    Style,
    prepare_axes_grid,
)
from hepunfold.plot.labels import format_label
from hepunfold.result import Result, get_estimate
from hepunfold.result.result import check_comparable
from hepunfold.typing import Array, HistogramLike

MAX_BIN_COUNT = 20  # 210 panels, on a figure of 24 inches
COLOR_BY_LEVEL = {0.95: "#c5def4", 0.68: COLORS[0]}  # in drawing order: the outer region first
OVERLAY_COLORS = COLORS[3:]  # the others are those of the main result and its markers
GAUSSIAN_SAMPLE_COUNT = 50_000  # enough for smooth 95% contours
RANGE_QUANTILES = 0.001, 0.999  # single outliers do not determine the axis range
RANGE_MARGIN = 0.08  # as a fraction of the range
HISTOGRAM_BIN_COUNT = 40
DENSITY_GRID_SIZE = 48  # cells along each axis; the density is smoothed over one cell


class _Overlay(NamedTuple):
    """The samples [sample, displayed bin] of a result that is drawn as outlines."""

    label: str
    samples: Array
    style: Style


class _Marker(NamedTuple):
    """A spectrum that every panel marks, with a value for each displayed bin."""

    label: str
    values: Array
    color: str
    symbol: str
    size: float


def corner(
    result: Result,
    *,
    truth: HistogramLike | None = None,
    bins: Sequence[int] | int = 10,
    compare: Mapping[str, Result] | None = None,
    label: str = "",
    ax: AxesLike | None = None,
) -> Drawn:
    """Draw the distribution of each bin, and the 68% and 95% regions of each pair of bins.

    Parameters
    ----------
    result
        A result without samples is drawn as the Gaussian of its covariance.
    truth
        A spectrum to mark, in the units of the result.
    bins
        Up to 20 flat bin indices, or the number of consecutive bins around the largest bin.
    compare
        ``{label: result}`` for other results with the same bins, which are drawn as outlines.
    label
        The name of `result` in the legend.
    ax
        None for a new figure, an empty figure, or a square grid of axes.
    """
    bin_indices = _select_bins(result, bins)
    bin_count = bin_indices.size
    samples = _get_samples(result, bin_indices)
    markers = _build_markers(result, truth, bin_indices)
    overlays = _build_overlays(compare or {}, result, bin_indices)
    ranges = _compute_axis_ranges([samples, *(overlay.samples for overlay in overlays)], markers)
    prefix = "Bin " if result.binning.axes[0].kind == "index" else ""
    titles = [prefix + result.binning.describe(index) for index in bin_indices]

    side_length = max(1.15 * bin_count + 1, 4.5)
    figure, grid = prepare_axes_grid(ax, (bin_count, bin_count), (side_length, side_length))
    artists: ArtistsByLabel = defaultdict(list)
    for row, column in np.ndindex(grid.shape):
        axes: Axes = grid.item(row, column)
        if column > row:
            axes.set_visible(False)
            continue
        _label_axis(axes.xaxis, titles[column] if row == bin_count - 1 else None, rotation=45)
        _label_axis(axes.yaxis, titles[row] if column == 0 < row else None, rotation=0)
        if row == column:
            _draw_marginal(axes, samples[:, row], ranges[row])
            for name, other_samples, style in overlays:
                outline = axes.stairs(
                    *_compute_marginal(other_samples[:, row], ranges[row]), **style
                )
                artists[name].append(outline)
            for name, values, color, _, _ in markers:
                artists[name].append(axes.axvline(values.item(row), color=color, linewidth=1))
        else:
            pair = [column, row]
            *density, thresholds = _compute_density(samples[:, pair], ranges[pair])
            for threshold, color in zip(thresholds, COLOR_BY_LEVEL.values(), strict=True):
                axes.contourf(*density, [threshold, np.inf], colors=[color])
            for name, other_samples, style in overlays:
                *density, thresholds = _compute_density(other_samples[:, pair], ranges[pair])
                line_style = {f"{key}s": value for key, value in style.items()}
                artists[name].append(axes.contour(*density, np.unique(thresholds), **line_style))
            for name, values, color, symbol, size in markers:
                artists[name] += axes.plot(*values[pair], symbol, color=color, markersize=size)
            axes.set_ylim(*ranges[row])
        axes.set_xlim(*ranges[column])
    # Below the top of the first panel, the legend leaves room for an experiment's label.
    anchor = blended_transform_factory(grid[-1, -1].transAxes, grid[0, 0].transAxes)
    _add_legend(figure, anchor, result.binning, label, overlays, markers, has_regions=bin_count > 1)
    visible_axes = list(grid[np.tril_indices(bin_count)])
    figure.align_labels(visible_axes)
    return Drawn(figure, visible_axes, dict(artists))


def _select_bins(result: Result, bins: Sequence[int] | int) -> Array:
    errors = result.errors.ravel()
    drawable_bins = np.flatnonzero(np.isfinite(errors) & (errors > 0))
    bin_count = bins if isinstance(bins, int) else len(bins)
    if not 0 < bin_count <= MAX_BIN_COUNT:
        raise InputError(f"bins must select 1 to {MAX_BIN_COUNT} bins, not {bin_count}.")
    if not drawable_bins.size:
        raise InputError("The result has no uncertainties to draw.")
    if isinstance(bins, int):
        peak_index = int(result.values.ravel()[drawable_bins].argmax())
        start = max(min(peak_index - bin_count // 2, drawable_bins.size - bin_count), 0)
        return drawable_bins[start : start + bin_count]
    for bin_index in bins:
        check_choice("truth bin", bin_index, drawable_bins.tolist())
    return np.array(bins)


def _get_samples(result: Result, bin_indices: Array) -> Array:
    """Return posterior samples [sample, bin], or draws from the Gaussian of the covariance."""
    if (samples := get_estimate(result).samples) is not None:
        return samples[:, bin_indices]
    correlation = result.correlation[np.ix_(bin_indices, bin_indices)]
    standardized_samples = np.random.default_rng(0).multivariate_normal(
        np.zeros(bin_indices.size), correlation, GAUSSIAN_SAMPLE_COUNT
    )
    values, errors = result.values.ravel()[bin_indices], result.errors.ravel()[bin_indices]
    return values + standardized_samples * errors


def _build_markers(
    result: Result, truth: HistogramLike | None, bin_indices: Array
) -> list[_Marker]:
    markers = [_Marker("Mean", result.values.ravel()[bin_indices], "black", "o", 3)]
    if (mode := get_estimate(result).mode) is not None:
        markers.append(_Marker("Mode", mode[bin_indices], COLORS[2], "D", 3))
    if truth is not None:
        truth_values = read_bins(truth, result.binning, "truth", "truth")[0]
        markers.append(_Marker("Truth", truth_values[bin_indices], COLORS[1], "*", 7))
    return markers


def _build_overlays(
    others: Mapping[str, Result], result: Result, bin_indices: Array
) -> list[_Overlay]:
    if not isinstance(others, Mapping) or not all(
        isinstance(other, Result) for other in others.values()
    ):
        raise InputError("compare must be a mapping from labels to results.")
    overlays = []
    for index, (label, other) in enumerate(others.items()):
        check_comparable(f"compare[{label!r}]", other, result)
        errors = other.errors.ravel()[bin_indices]
        if not (np.isfinite(errors) & (errors > 0)).all():
            raise InputError(f"compare[{label!r}] lacks an error in the bins {bin_indices}.")
        style = {"color": OVERLAY_COLORS[index % len(OVERLAY_COLORS)], "linewidth": 0.9}
        overlays.append(_Overlay(str(label), _get_samples(other, bin_indices), style))
    return overlays


def _compute_axis_ranges(sample_sets: list[Array], markers: list[_Marker]) -> Array:
    """Return the limits [bin, low or high] that contain the markers and most samples."""
    quantiles = [np.quantile(samples, RANGE_QUANTILES, axis=0) for samples in sample_sets]
    values = np.vstack([*quantiles, *(marker.values for marker in markers)])
    margins = RANGE_MARGIN * np.ptp(values, axis=0)
    return np.column_stack([values.min(axis=0) - margins, values.max(axis=0) + margins])


def _compute_marginal(samples: Array, x_range: Array) -> tuple[Array, Array]:
    """Return the fractions of `samples` in a histogram, and its edges."""
    counts, edges = np.histogram(samples, HISTOGRAM_BIN_COUNT, tuple(x_range))
    return counts / len(samples), edges


def _draw_marginal(axes: Axes, samples: Array, x_range: Array) -> None:
    fractions, edges = _compute_marginal(samples, x_range)
    axes.stairs(fractions, edges, fill=True, color=COLOR_BY_LEVEL[0.95])
    axes.stairs(fractions, edges, color=COLORS[0])
    axes.set_yticks([])


def _compute_density(samples: Array, ranges: Array) -> tuple[Array, Array, Array, Array]:
    """Return x, y, the density [y, x], and its threshold for each level.

    The density exceeds a threshold in the smallest region with that fraction of `samples`.
    """
    from scipy.ndimage import gaussian_filter

    x_samples, y_samples = samples.T
    counts, x_edges, y_edges = np.histogram2d(x_samples, y_samples, DENSITY_GRID_SIZE, ranges)
    density = gaussian_filter(counts, 1.0)
    descending_order = np.argsort(density, axis=None)[::-1]
    enclosed_fractions = np.cumsum(counts.ravel()[descending_order]) / counts.sum()
    x, y = ((edges[1:] + edges[:-1]) / 2 for edges in (x_edges, y_edges))
    boundary_cells = descending_order[np.searchsorted(enclosed_fractions, list(COLOR_BY_LEVEL))]
    return x, y, density.T, density.ravel()[boundary_cells]


def _label_axis(axis: Axis, title: str | None, rotation: float) -> None:
    """Set the ticks of `axis`; only one with a `title` gets tick labels."""
    axis.minorticks_off()
    axis.set_major_locator(MaxNLocator(3, prune=None, min_n_ticks=2))
    axis.set_major_formatter("{x:.6g}" if title else "")
    axis.set_tick_params(labelsize="x-small", labelrotation=rotation)
    if title:
        axis.set_label_text(format_label(title).replace(" x ", "\n"), fontsize="small")


def _add_legend(
    figure: FigureBase,
    anchor: Transform,
    binning: Binning,
    label: str,
    overlays: list[_Overlay],
    markers: list[_Marker],
    has_regions: bool,
) -> None:
    region_handles = [
        Patch(color=color, label=f"{format_label(label)} {level:.0%} region".strip())
        for level, color in reversed(COLOR_BY_LEVEL.items())
    ]
    line_handles = [
        Line2D([], [], label=format_label(overlay.label), **overlay.style) for overlay in overlays
    ]
    line_handles += [
        Line2D([], [], color=marker.color, marker=marker.symbol, label=marker.label)
        for marker in markers
    ]
    axis_titles = [title for axis in binning.axes if (title := axis.label or axis.name)]
    figure.legend(
        handles=[*region_handles, *line_handles] if has_regions else line_handles,
        loc="upper right",
        bbox_to_anchor=(1, 1),
        bbox_transform=anchor,
        frameon=False,
        title="Bins of " + " and\n".join(map(format_label, axis_titles)) if axis_titles else None,
    )
