"""Heatmaps of the response and correlation matrices, and the efficiency plot of a response."""

import math
from collections.abc import Mapping

import hist
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from hepunfold.binning import Binning, Slice
from hepunfold.linalg import safe_divide
from hepunfold.matrices import compute_column_sums, list_cells, scale_columns
from hepunfold.plot.axis_layout import build_flat_layout
from hepunfold.plot.figure import ArtistsByLabel, AxesLike, Drawn, Style, prepare_axes_grid
from hepunfold.plot.labels import format_axis_title, format_label, format_tick_labels
from hepunfold.plot.series import Series, draw_series
from hepunfold.response import Response
from hepunfold.result import Result
from hepunfold.result.titles import format_interval, format_range
from hepunfold.typing import Array, Matrix

HEATMAP_SIZE = 6.4, 5.3  # in inches
MAX_ANNOTATED_BIN_COUNT = 16  # smaller cells are narrower than their numbers
MIN_ANNOTATED_PERCENTAGE = 0.5  # smaller values would be printed as 0
DARK_CELL_FRACTION = 0.6  # cells above this fraction of the color scale get white numbers
MIN_ANTIALIASED_BIN_COUNT = 600  # from here on, a cell is about one pixel or smaller
MAX_IMAGE_SIZE = 500  # a larger response is drawn in blocks, so that a thin band stays visible
MAX_TICK_COUNT = 17  # all edges of 16 bins
MAX_HORIZONTAL_TICK_CHARACTERS = 40  # x tick labels with more characters in total are rotated
SLICE_LABEL_CHARACTERS = 42  # the length of a side of the matrix, in the font of its ticks
MAX_MARKED_BIN_COUNT = 60  # the ticks at the edges of more bins would merge


def response(
    response: Response | Mapping[str, Response],
    *,
    ax: AxesLike | None = None,
    efficiency: bool = False,
) -> Drawn:
    """Draw the distribution of each truth bin's matched entries over the measured bins, in percent.

    Parameters
    ----------
    response
        Its truth bins are drawn along x, and its measured bins along y. With
        ``{channel: response}``, each channel has a panel.
    ax
        None for a new figure, an empty figure, or axes.
    efficiency
        Draw ``P[measured, truth]``, whose columns sum to the efficiency instead of 100%.
    """
    responses = response if isinstance(response, Mapping) else {"": response}
    size = HEATMAP_SIZE[0] * len(responses), HEATMAP_SIZE[1]
    figure, [row] = prepare_axes_grid(ax, (1, len(responses)), size)
    artists: ArtistsByLabel = {"cells": [], "numbers": []}
    for axes, (channel, item) in zip(row, responses.items(), strict=True):
        for label, channel_artists in _draw_response(axes, item, efficiency, channel).items():
            artists[label] += channel_artists
    return Drawn(figure, list(row), artists)


def _draw_response(
    axes: Axes, response: Response, efficiency: bool, channel: str
) -> ArtistsByLabel:
    matrix = response.simulation.matrix
    if not efficiency:
        matrix = scale_columns(
            matrix, safe_divide(np.ones(matrix.shape[1]), compute_column_sums(matrix))
        )
    percentages = 100 * _compute_block_maxima(matrix)
    title = "Response [%]" if efficiency else "Migration [% of the truth bin]"
    if channel:
        title = f"{format_label(channel)}: {title}"
    artists = _draw_heatmap(axes, percentages, title, "Blues", 0, 100 * min(matrix.max(), 1))
    row_count, column_count = matrix.shape
    artists["cells"][0].set_extent((-0.5, column_count - 0.5, -0.5, row_count - 0.5))
    _label_heatmap(axes, response.truth_binning, response.measured_binning, "Truth", "Measured")
    return artists


def correlation(result: Result, *, ax: AxesLike | None = None) -> Drawn:
    """Draw the total correlation matrix in percent; bins without a finite error are gray."""
    errors = result.errors.ravel()
    has_error = np.isfinite(errors) & (errors > 0)
    percentages = np.where(np.outer(has_error, has_error), 100 * result.correlation, np.nan)
    figure, [[axes]] = prepare_axes_grid(ax, size=HEATMAP_SIZE)
    artists = _draw_heatmap(axes, percentages, "Correlation [%]", "RdBu_r", -100, 100)
    if len(result.parts) in (0, result.binning.size):
        _label_heatmap(axes, result.binning, result.binning)
    else:
        names = hist.axis.StrCategory(list(result.parts))
        bin_numbers = [np.arange(part.binning.size + 1.0) for part in result.parts.values()]
        binning = Binning.sliced(names, bin_numbers)
        _label_heatmap(axes, binning, binning)
        axes.set(xlabel="", ylabel="")
    return Drawn(figure, [axes], artists)


def efficiency(response: Response, *, ax: AxesLike | None = None) -> Drawn:
    """Draw the efficiency, purity and stability of each truth bin.

    The acceptance is added if there are fakes and the measured and truth binnings are equal.
    """
    fractions_by_label = {
        "Efficiency": response.efficiency,
        "Purity": response.purity,
        "Stability": response.stability,
    }
    has_fakes = response.simulation.fakes.any()
    if has_fakes and response.measured_binning.matches(response.truth_binning):
        fractions_by_label["Acceptance"] = response.acceptance
    has_entries = response.simulation.truth != 0
    series = [
        Series(label, np.where(has_entries, fractions.ravel(), np.nan))
        for label, fractions in fractions_by_label.items()
        if np.isfinite(fractions).any()
    ]
    return draw_series(response.truth_binning, series, ax=ax, ylabel="Fraction")


def _compute_block_maxima(matrix: Matrix) -> Array:
    """Return the cells, NaN if empty, merged into at most `MAX_IMAGE_SIZE` blocks on each side."""
    rows, columns, values = list_cells(matrix)
    row_count, column_count = matrix.shape
    height, width = min(row_count, MAX_IMAGE_SIZE), min(column_count, MAX_IMAGE_SIZE)
    blocks = rows.astype(int) * height // row_count, columns.astype(int) * width // column_count
    maxima = np.full((height, width), np.nan)
    np.fmax.at(maxima, blocks, np.where(values == 0, np.nan, values))
    return maxima


def _draw_heatmap(
    axes: Axes, percentages: Array, title: str, colormap: str, vmin: float, vmax: float
) -> ArtistsByLabel:
    bin_count = max(percentages.shape)
    image = axes.imshow(
        percentages,
        colormap,
        vmin=vmin,
        vmax=vmax,
        origin="lower",
        aspect="auto",
        interpolation="nearest" if bin_count < MIN_ANTIALIASED_BIN_COUNT else "antialiased",
    )
    if vmin < 0:  # on a diverging scale, white means zero, so NaN needs another color
        image.set_cmap(image.get_cmap().with_extremes(bad="0.8"))
    axes.figure.colorbar(image, ax=axes, pad=0.02).set_label(title, loc="top")
    is_annotated = bin_count <= MAX_ANNOTATED_BIN_COUNT
    annotations = _annotate_cells(axes, percentages, vmax) if is_annotated else []
    return {"cells": [image], "numbers": annotations}


def _annotate_cells(axes: Axes, percentages: Array, vmax: float) -> list[Text]:
    style: Style = {"ha": "center", "va": "center", "fontsize": "x-small", "in_layout": False}
    annotations = []
    for row, column in np.argwhere(np.abs(percentages) >= MIN_ANNOTATED_PERCENTAGE):
        percentage = percentages[row, column]
        color = "white" if abs(percentage) > DARK_CELL_FRACTION * vmax else "black"
        annotations.append(axes.text(column, row, f"{percentage:.0f}", color=color, **style))
    return annotations


def _label_heatmap(
    axes: Axes, x_binning: Binning, y_binning: Binning, x_side: str = "", y_side: str = ""
) -> None:
    """Set the ticks and titles of both axes; a side is "Truth", "Measured" or empty."""
    titles = []
    for plot_axis, draw_line, binning, side in (
        (axes.xaxis, axes.axvline, x_binning, x_side),
        (axes.yaxis, axes.axhline, y_binning, y_side),
    ):
        plot_axis.minorticks_off()
        is_horizontal, slices = plot_axis is axes.xaxis, binning.slices()
        if _has_edge_ticks(binning):
            _set_edge_ticks(plot_axis, binning, may_rotate=is_horizontal)
            axis = binning.axes[0]
            title = format_axis_title(axis) if axis.label or axis.name or not side else ""
        elif _has_slice_ticks(slices):
            _set_slice_ticks(plot_axis, binning, slices, is_horizontal)
            title = _format_slice_title(binning)
        else:
            plot_axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            names = [format_axis_title(axis) for axis in binning.axes if axis.label or axis.name]
            title = f"Bin number ({', '.join(names)})" if names else "Bin number"
        for boundary in build_flat_layout(binning).slice_boundaries:
            draw_line(boundary, color="0.4", linewidth=0.5)
        titles.append(": ".join(filter(None, [side, title])))
    axes.set_xlabel(titles[0], loc="right")
    axes.set_ylabel(titles[1], loc="top")


def _has_edge_ticks(binning: Binning) -> bool:
    """Return True if the ticks show edges or categories, and False for flat bin indices."""
    return len(binning.axes) == 1 and binning.axes[0].kind != "index" and binning.is_grid


def _set_edge_ticks(plot_axis: Axis, binning: Binning, may_rotate: bool) -> None:
    axis = binning.axes[0]
    if axis.categories or axis.is_labeled:
        positions, labels = np.arange(len(axis), dtype=float), format_tick_labels(axis.bin_names)
    else:
        positions, labels = np.arange(len(axis) + 1) - 0.5, [f"{edge:.4g}" for edge in axis.edges]
    stride = math.ceil(len(labels) / MAX_TICK_COUNT)
    positions, labels = positions[::stride], labels[::stride]
    is_rotated = may_rotate and sum(map(len, labels)) > MAX_HORIZONTAL_TICK_CHARACTERS
    underflow_offset = 1 if binning.flow else 0
    plot_axis.set_ticks(positions + underflow_offset, labels, rotation=45 if is_rotated else 0)


def _has_slice_ticks(slices: list[Slice]) -> bool:
    """Return True if there are several slices, each of which is a range of flat bins."""
    return len(slices) > 1 and all(np.ptp(item.bins) < len(item.bins) for item in slices)


def _set_slice_ticks(
    plot_axis: Axis, binning: Binning, slices: list[Slice], is_horizontal: bool
) -> None:
    """Write the range of each slice at its center, and mark the edges of the bins."""
    slices = slices[:: math.ceil(len(slices) / MAX_TICK_COUNT)]
    labels = format_tick_labels(
        ", ".join(
            format_interval(binning.axes[index], *item.ranges[index]) for index in item.ranges
        )
        for item in slices
    )
    centers = [float(np.mean(item.bins)) for item in slices]
    min_distance = np.diff(np.sort(centers)).min() / binning.size
    has_room = max(map(len, labels)) < SLICE_LABEL_CHARACTERS * min_distance
    style: Style = {"rotation": 90 * has_room, "va": "center"}
    if is_horizontal:
        style = {} if has_room else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    plot_axis.set_ticks(centers, labels, **style)
    plot_axis.set_tick_params(which="major", length=0)
    if binning.size <= MAX_MARKED_BIN_COUNT:
        plot_axis.set_ticks(np.arange(binning.size + 1) - 0.5, minor=True)


def _format_slice_title(binning: Binning) -> str:
    """Name the axes whose ranges the ticks show, and the axis that runs within each slice."""
    *outer_titles, inner_title = (
        format_axis_title(axis, f"axis {index}") for index, axis in enumerate(binning.axes)
    )
    low, high = binning.bounds(-1)
    limits = {(low[item.bins[0]], high[item.bins[-1]]) for item in binning.slices()}
    inner_axis = binning.axes[-1]
    if (
        len(limits) == 1
        and inner_axis.kind in ("regular", "variable")
        and not inner_axis.is_labeled
    ):
        inner_title = (
            format_label(format_range(binning, len(outer_titles), *limits.pop())) or inner_title
        )
    return f"{', '.join(outer_titles)}\nWithin each: {inner_title}"
