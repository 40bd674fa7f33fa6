"""The breakdown of the uncertainty by source, and the impacts and pulls of the systematics."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer

from hepunfold.errors import InputError, check_choice
from hepunfold.plot.axis_layout import build_result_layouts
from hepunfold.plot.figure import (
    COLORS,
    REFERENCE_LINE_STYLE,
    ArtistsByLabel,
    AxesLike,
    Drawn,
    list_user_axes,
    prepare_axes_grid,
    set_bar_rows,
)
from hepunfold.plot.labels import format_label, format_tick_labels
from hepunfold.plot.series import Panel, Series, draw_panels
from hepunfold.result import Result
from hepunfold.result.error_bars import compute_signed_shifts, compute_source_errors
from hepunfold.result.largest_sources import select_largest_groups
from hepunfold.result.result import require_uncertainties
from hepunfold.result.titles import LABEL_BY_SOURCE, format_bin
from hepunfold.systematics import BUILTIN_SOURCES

# If one bin's relative uncertainty exceeds the median by this factor, a linear axis would make
# all other bins unreadable.
LOG_SCALE_MEDIAN_RATIO = 12
# A logarithmic axis ends this factor below the smallest total; smaller sources are negligible.
LOG_SCALE_LOWER_LIMIT_DIVISOR = 30
MIN_PULL_LIMIT = 2.5  # the two-sigma band is always visible


def uncertainties(result: Result, *, ax: AxesLike | None = None, most: int = 7) -> Drawn:
    """Draw the relative uncertainty of each bin in percent: the total and its largest components.

    Parameters
    ----------
    result
        Sources that belong to a group are drawn as that group.
    ax
        None for a new figure, an empty figure, a single axes, or axes for each slice.
    most
        The maximum number of sources or groups. The others are added in quadrature.
    """
    one_percent = np.abs(result.values.ravel()) / 100
    series = [absolute.divide_by(one_percent) for absolute in _build_breakdown(result, most)]
    totals = series[0].values
    is_logarithmic = bool(np.nanmax(totals) > LOG_SCALE_MEDIAN_RATIO * np.nanmedian(totals))
    layouts = build_result_layouts(result, len(list_user_axes(ax)))
    panel = Panel(series, "Relative uncertainty [%]", log=is_logarithmic)
    drawn = draw_panels(layouts, panel, None, ax)
    if is_logarithmic:
        for axes in drawn.axes:
            axes.set_ylim(
                bottom=max(axes.get_ylim()[0], np.nanmin(totals) / LOG_SCALE_LOWER_LIMIT_DIVISOR)
            )
    return drawn


def _build_breakdown(result: Result, max_group_count: int) -> list[Series]:
    """Return the total error, then the groups by their summed fraction of the variance."""
    require_uncertainties(result)
    errors_by_group, remaining_errors = select_largest_groups(result, max_group_count)
    series = [Series("Total", result.errors.ravel(), color="black")]
    for name, errors in errors_by_group.items():
        series.append(Series(LABEL_BY_SOURCE.get(name, name), errors))
    if remaining_errors:
        combined_errors = np.linalg.norm(remaining_errors, axis=0)
        series.append(Series(f"{len(remaining_errors)} others", combined_errors, color="0.6"))
    return series


def pulls(
    result: Result, *, bin: int | None = None, ax: AxesLike | None = None, most: int = 20
) -> Drawn:
    """Draw the systematics ranked by their impact, beside their pulls if the method fits them.

    Parameters
    ----------
    result
        A result with at least one systematic.
    bin
        Show the signed impacts on the bin with this flat index. By default, the impact is the
        median over the bins of the relative uncertainty from a systematic.
    ax
        None for a new figure, an empty figure, or axes: two if the result has pulls.
    most
        The maximum number of systematics.
    """
    impacts = _compute_impacts(result, bin)
    names = sorted(impacts, key=lambda name: -impacts[name])[:most]
    column_count, width = (2, 6.9) if result.pulls else (1, 6.0)
    size = width, 1.5 + 0.24 * len(names)
    figure, grid = prepare_axes_grid(ax, (1, column_count), size, sharey=True)
    impact_axes, rows = grid[0, 0], np.arange(len(names))
    if bin is None:
        bars = impact_axes.barh(rows, [impacts[name] for name in names], 0.7, color=COLORS[0])
        xlabel = "Median impact on a bin [%]"
        artists = {"impact": [bars]}
    else:
        artists = _draw_signed_impacts(impact_axes, result, names, bin)
        xlabel = f"Impact [%]\n{format_label(format_bin(result.binning, bin))}"
    if len(impacts) > most:
        xlabel += f"\nThe largest {most} of {len(impacts)} systematics"
    impact_axes.set_xlabel(xlabel, loc="right")
    if result.pulls:
        artists["pulls"] = [_draw_pulls(grid[0, 1], result, names)]
    impact_axes.set_yticks(
        rows,
        format_tick_labels(LABEL_BY_SOURCE.get(name, name) for name in names),
        fontsize="small",
    )
    for axes in grid.flat:
        set_bar_rows(axes, len(names))
    return Drawn(figure, list(grid.flat), artists)


def _compute_impacts(result: Result, bin_index: int | None) -> dict[str, float]:
    """Return each systematic's relative error in percent: in one bin, or the median over bins."""
    magnitudes = np.abs(result.values.ravel())
    bin_indices = np.flatnonzero(magnitudes > 0).tolist()
    if bin_index is not None:
        check_choice("truth bin", bin_index, bin_indices)
        bin_indices = [bin_index]
    impacts = {
        name: 100 * float(np.median(errors[bin_indices] / magnitudes[bin_indices]))
        for name, errors in compute_source_errors(result).items()
        if name not in BUILTIN_SOURCES or name in result.pulls
    }
    if not impacts:
        raise InputError("The result has no systematics, so it has no pulls or impacts to draw.")
    return impacts


def _draw_signed_impacts(
    axes: Axes, result: Result, names: list[str], bin_index: int
) -> ArtistsByLabel:
    shifts = np.array([compute_signed_shifts(result, name)[:, bin_index] for name in names])
    impacts = 100 * shifts.reshape(-1, 2) / abs(result.values.ravel()[bin_index])
    bar_height, artists = 0.36, {}
    for index, label in enumerate(("Up", "Down")):
        y = np.arange(len(names)) + bar_height * index - bar_height / 2
        bars = axes.barh(y, impacts[:, index], bar_height, color=COLORS[index], label=label)
        artists[label] = [bars]
    axes.use_sticky_edges = False
    axes.axvline(0, **REFERENCE_LINE_STYLE)
    axes.legend(frameon=False, fontsize="small", loc="lower right")  # beside the shortest bars
    return artists


def _draw_pulls(axes: Axes, result: Result, names: list[str]) -> ErrorbarContainer:
    values, errors = np.transpose([result.pulls.get(name, (np.nan, np.nan)) for name in names])
    for sigmas, color in ((2, "0.93"), (1, "0.82")):
        axes.axvspan(-sigmas, sigmas, color=color, linewidth=0, zorder=0)
    axes.axvline(0, **REFERENCE_LINE_STYLE)
    limit = np.nanmax([MIN_PULL_LIMIT, *(1.1 * (np.abs(values) + errors))])
    axes.set_xlim(-limit, limit)
    axes.set_xlabel(r"Pull $(\hat\theta - \theta_0) / \Delta\theta$", loc="right")
    rows = np.arange(len(names))
    return axes.errorbar(values, rows, xerr=errors, fmt="o", color="black", markersize=4)
