"""The arrangement of panels in a figure, and of their titles and their legend.

The space above the panels and the upper left corner of the first stay free for an experiment's
label.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import FigureBase
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from mpl_toolkits.axes_grid1 import make_axes_locatable

from hepunfold.errors import InputError
from hepunfold.plot.axis_layout import AxisLayout
from hepunfold.plot.figure import AxesLike, Style, list_user_axes, prepare_figure, set_inward_ticks
from hepunfold.plot.labels import format_label
from hepunfold.typing import Array

MAX_INSET_LEGEND_ROWS = 6  # a longer legend goes below the axes
LEGEND_CHARACTERS_PER_PANEL = 45  # the width of one panel in the legend's font
LEGEND_HANDLE_CHARACTERS = 8  # the width of a legend handle with its padding
# In units of the font size: a line of a title or legend, the margin, and an experiment's label.
LINE_HEIGHT, TEXT_MARGIN, EXPERIMENT_LABEL_HEIGHT = 1.3, 0.8, 3.8
# Texts in an upper corner extend at most this fraction of the panel's width.
CORNER_WIDTH = 0.55
LAYOUT_HEIGHT_RATIO = 0.85  # the labels and the legend can later shrink a panel by this factor
MAX_TEXT_FRACTION = 0.5  # of the height of a panel; a small one still shows its contents

type AxesPair = tuple[Axes, Axes | None]  # the main and the lower panel of one slice


def prepare_axes_pairs(
    ax: AxesLike | None, pair_count: int, has_lower_panel: bool, shares_scale: bool
) -> tuple[FigureBase, list[AxesPair]]:
    """Return the figure, and the user's axes in `ax` or else new ones in a grid."""
    if not (user_axes := list_user_axes(ax)):
        return _create_axes_pairs(ax, pair_count, has_lower_panel, shares_scale)
    figure = user_axes[0].figure
    if has_lower_panel and len(user_axes) == 2 * pair_count:
        return figure, list(zip(user_axes[::2], user_axes[1::2], strict=True))
    if len(user_axes) != pair_count:
        raise InputError(
            f"ax holds {len(user_axes)} axes. Pass one, or one for each of {pair_count} slices."
        )
    return figure, [
        (axes, _append_lower_axes(axes) if has_lower_panel else None) for axes in user_axes
    ]


def _append_lower_axes(main_axes: Axes) -> Axes:
    divider = make_axes_locatable(main_axes)
    return divider.append_axes("bottom", size="35%", pad="3%", sharex=main_axes)


def _create_axes_pairs(
    ax: AxesLike | None, pair_count: int, has_lower_panel: bool, shares_scale: bool
) -> tuple[FigureBase, list[AxesPair]]:
    column_count = _choose_column_count(pair_count)
    row_count = math.ceil(pair_count / column_count)
    width, height, legend_height = (6.0, 4.0, 0.0) if pair_count == 1 else (3.7, 3.0, 0.4)
    height_ratios: list[float] = [3]
    if has_lower_panel:
        height, height_ratios = height + 0.9, [3, 1.1]
    figure = prepare_figure(ax, (width * column_count, height * row_count + legend_height))
    grid = figure.add_gridspec(
        row_count * len(height_ratios), column_count, height_ratios=height_ratios * row_count
    )
    axes_pairs: list[AxesPair] = []
    for index in range(pair_count):
        row, column = divmod(index, column_count)
        first_main, first_lower = axes_pairs[0] if index and shares_scale else (None, None)
        main_axes = figure.add_subplot(grid[row * len(height_ratios), column], sharey=first_main)
        lower_axes = None
        if has_lower_panel:
            cell = grid[2 * row + 1, column]
            lower_axes = figure.add_subplot(cell, sharex=main_axes, sharey=first_lower)
        for axes in filter(None, (main_axes, lower_axes)):
            set_inward_ticks(axes)
            if column and shares_scale:
                axes.tick_params(which="both", labelleft=False)
                axes.yaxis.label.set_visible(False)
                axes.yaxis.offsetText.set_visible(False)
        axes_pairs.append((main_axes, lower_axes))
    return figure, axes_pairs


def _choose_column_count(pair_count: int) -> int:
    """Return one row for up to three panels, and a nearly square grid for more."""
    return pair_count if pair_count <= 3 else math.ceil(math.sqrt(pair_count))


def add_panel_title(axes: Axes, title: str) -> None:
    """Write `title` in the upper right corner, below any other text that would overlap it."""
    annotation = axes.annotate(
        title,
        (1, 1),
        (-TEXT_MARGIN, -TEXT_MARGIN),
        "axes fraction",
        "offset fontsize",
        ha="right",
        va="top",
        fontsize="small",
        in_layout=False,
        annotation_clip=False,
    )
    annotation.xycoords = partial(_find_title_area, axes, annotation)


def _find_title_area(axes: Axes, title: Text, renderer: RendererBase) -> Bbox:
    """Return the part of `axes` below the texts, such as a long label, that reach `title`."""
    area, margin = axes.bbox, TEXT_MARGIN * float(title.get_fontsize()) * axes.figure.dpi / 72
    # The method of `Annotation` would call this function.
    left = area.x1 - Text.get_window_extent(title, renderer).width - 2 * margin
    boxes = (
        text.get_window_extent(renderer)
        for text in axes.texts
        if text is not title and not text.get_rotation()
    )
    bottoms = [box.y0 for box in boxes if box.x1 > left and box.y0 > area.y0 + area.height / 2]
    return Bbox.from_extents(area.x0, area.y0, area.x1, min([area.y1, *bottoms]))


def add_legend(
    figure: FigureBase,
    main_axes: Sequence[Axes],
    handle_by_label: dict[str, Any],
    title: str,
    force_inset: bool,
) -> int:
    """Add the legend below the `title` of the first axes, or below all axes if it needs more room.

    Returns the number of its rows inside the first axes.
    """
    handles, labels = list(handle_by_label.values()), list(map(format_label, handle_by_label))
    style: Style = {"frameon": False, "fontsize": "small"}
    if force_inset or (len(main_axes) == 1 and len(labels) <= MAX_INSET_LEGEND_ROWS):
        column_count = math.ceil(len(labels) / MAX_INSET_LEGEND_ROWS) or 1
        top = 1 - _measure_lines(main_axes[0], len(title.splitlines())) * bool(title)
        style |= {"loc": "upper right", "bbox_to_anchor": (1, top), "ncols": column_count}
        main_axes[0].legend(handles, labels, **style)
        return math.ceil(len(labels) / column_count)
    available_width = LEGEND_CHARACTERS_PER_PANEL * max(_choose_column_count(len(main_axes)), 2)
    entry_widths = [len(label) + LEGEND_HANDLE_CHARACTERS for label in labels]
    column_count = len(labels)
    if sum(entry_widths) >= available_width:
        column_count = max(available_width // max(entry_widths), 1)
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, **style)
    return 0


def compute_required_height(
    axes: Axes, layout: AxisLayout, maxima: Array, legend_row_count: int | None
) -> float:
    """Return the factor on the y range that keeps the `maxima` of the bins below the texts.

    `legend_row_count` is None except for the first panel, which may get an experiment's label.
    """
    to_fractions = axes.transScale + axes.transLimits
    heights = np.append(np.nan_to_num(maxima, nan=axes.get_ylim()[0]), axes.get_ylim()[0])
    x, y = to_fractions.transform(np.column_stack([layout.edges, heights])).T
    line_count = len(layout.title.splitlines()) + (legend_row_count or 0)
    corners = [(x[1:] > 1 - CORNER_WIDTH, _measure_lines(axes, line_count) * bool(line_count))]
    if legend_row_count is not None:
        corners.append((x[:-1] < CORNER_WIDTH, _convert_to_fraction(axes, EXPERIMENT_LABEL_HEIGHT)))
    return max(min(y[:-1][mask].max(), 1) / (1 - fraction) for mask, fraction in corners)


def scale_y_range(axes: Axes, limits: tuple[float, float], factor: float) -> None:
    """Set the y range to `factor` times that of `limits` by raising its top, on any scale."""
    transform = axes.yaxis.get_transform()
    low, high = transform.transform(limits)
    axes.set_ylim(limits[0], transform.inverted().transform([low + factor * (high - low)])[0])


def _measure_lines(axes: Axes, line_count: int) -> float:
    """Return the height of `line_count` lines and their margin, as a fraction of `axes`."""
    return _convert_to_fraction(axes, TEXT_MARGIN + LINE_HEIGHT * line_count)


def _convert_to_fraction(axes: Axes, font_sizes: float) -> float:
    height_in_points = 72 * LAYOUT_HEIGHT_RATIO * axes.bbox.height / axes.figure.dpi
    return min(font_sizes * mpl.rcParams["font.size"] / height_in_points, MAX_TEXT_FRACTION)
