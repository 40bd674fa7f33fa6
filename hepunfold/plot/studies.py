"""The figures of `hepunfold.studies`, which `Study.plot` draws from arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hepunfold.binning import Binning
from hepunfold.plot.figure import (
    COLORS,
    REFERENCE_LINE_STYLE,
    AxesLike,
    Drawn,
    Style,
    add_legend_above,
    get_line_style,
    prepare_axes_grid,
    set_bar_rows,
)
from hepunfold.plot.labels import format_label, format_tick_labels
from hepunfold.plot.series import Panel, Series, draw_series
from hepunfold.plot.spectrum_plot import spectrum
from hepunfold.result import Result
from hepunfold.typing import Array

BAND_COLOR = "0.88"
BAR_GROUP_HEIGHT = 0.7  # in rows, which leaves a gap between groups
LOG_SCALE_OPTION_RATIO = 25  # a scan over a wider range has a logarithmic x axis
# The errors at the weakest regularization can be orders of magnitude larger than the others, so
# the y axis ends at this multiple of the errors at the recommended value.
MAX_SCAN_ERROR_RATIO = 4


def draw_agreement(
    binning: Binning,
    spectra_by_label: Mapping[str, Array],
    errors: Array,
    pulls: Array,
    **options: Any,
) -> Drawn:
    """Draw an observed spectrum with `errors` and an expected spectrum, above their pulls."""
    (observed_label, observed), (expected_label, expected) = spectra_by_label.items()
    series = [
        Series(observed_label, observed, errors, "points", "black"),
        Series(expected_label, expected),
    ]
    defaults: Style = {"ylabel": "Entries", "log": None, "lower_panel": _build_pull_panel(pulls)}
    return draw_series(binning, series, **defaults | options)


def draw_deviations(
    binning: Binning,
    deviations_by_label: Mapping[str, Array],
    quantity: str,
    tolerance: float,
    **options: Any,
) -> Drawn:
    """Draw a `quantity` such as the bias, in standard deviations, over the band of `tolerance`."""
    series = [Series(label, deviations) for label, deviations in deviations_by_label.items()]
    series.append(_build_band("Tolerance", np.full(binning.size, tolerance)))
    defaults: Style = {"ylabel": f"{quantity.capitalize()} / uncertainty", "reference_level": 0.0}
    return draw_series(binning, series, **defaults | options)


def draw_non_closure(
    binning: Binning, relative_bias: Array, relative_errors: Array, **options: Any
) -> Drawn:
    """Draw the relative bias over the band of the relative uncertainty, in percent."""
    series = [
        Series("Non-closure", 100 * relative_bias),
        _build_band("Total uncertainty", 100 * relative_errors),
    ]
    defaults: Style = {"ylabel": "Relative difference [%]", "reference_level": 0.0}
    return draw_series(binning, series, **defaults | options)


def draw_comparison(
    result: Result, label: str, results_by_label: Mapping[str, Result], **options: Any
) -> Drawn:
    """Draw the results of other methods and their ratios to `result`."""
    defaults: Style = {"label": label, "ratio_label": f"Ratio to {result.method}"}
    return spectrum(result, results_by_label, **defaults | options)


def draw_coverage(
    binning: Binning,
    coverage: Array,
    coverage_error: Array,
    pull_mean: Array,
    pull_width: Array,
    level: float,
    *,
    ax: AxesLike | None = None,
) -> Drawn:
    """Draw the coverage of each bin, above its mean pull with the pull width as the error bar."""
    points = Series(f"{level:.1%} intervals", coverage, coverage_error, "points", "black")
    pull_panel = _build_pull_panel(pull_mean, pull_width)
    return draw_series(
        binning, [points], ax=ax, ylabel="Coverage", reference_level=level, lower_panel=pull_panel
    )


def _build_band(label: str, half_widths: Array) -> Series:
    return Series(label, np.zeros(half_widths.size), half_widths, "band", BAND_COLOR)


def _build_pull_panel(pulls: Array, pull_widths: Array | None = None) -> Panel:
    points = Series("", pulls, pull_widths, "points", "black")
    return Panel([_build_band("", np.ones(pulls.size)), points], "Pull", reference_level=0.0)


def draw_ranks(ranks: Array, false_positive_rate: float, *, ax: AxesLike | None = None) -> Drawn:
    """Draw the empirical distribution function of each column of `ranks` minus the uniform one.

    `ranks` has a row for each toy, and its last column is for the sum of all bins. By the
    Dvoretzky-Kiefer-Wolfowitz inequality with a Bonferroni correction, uniform ranks leave the
    band with a probability of at most `false_positive_rate`.
    """
    figure, [[axes]] = prepare_axes_grid(ax)
    toy_count, curve_count = ranks.shape
    sorted_ranks = np.sort(ranks, axis=0)
    differences = (np.arange(toy_count)[:, None] + 0.5) / toy_count - sorted_ranks
    half_width = np.sqrt(np.log(2 * curve_count / false_positive_rate) / (2 * toy_count))
    artists = {
        "Expected": [axes.axhspan(-half_width, half_width, color=BAND_COLOR, linewidth=0)],
        "Bins": axes.plot(
            sorted_ranks[:, :-1], differences[:, :-1], color=COLORS[0], linewidth=0.6
        ),
        "Total": axes.plot(sorted_ranks[:, -1], differences[:, -1], color="black"),
    }
    axes.set(xlim=(0, 1), xlabel="Rank of the truth", ylabel="Cumulative fraction minus rank")
    axes.margins(y=0.2)
    axes.legend([artists[label][0] for label in artists], list(artists), frameon=False, ncols=3)
    return Drawn(figure, [axes], artists)


def draw_chi2_comparison(
    model_names: Sequence[str],
    chi2_by_label: Mapping[str, Sequence[float]],
    *,
    ax: AxesLike | None = None,
) -> Drawn:
    """Draw a group of horizontal bars for each model, with one bar for each label."""
    figure, [[axes]] = prepare_axes_grid(ax, size=(6.0, 1.4 + 0.6 * len(model_names)))
    rows, bar_height = np.arange(len(model_names)), BAR_GROUP_HEIGHT / len(chi2_by_label)
    artists = {}
    for index, (label, chi2_values) in enumerate(chi2_by_label.items()):
        y = rows + (index + 0.5) * bar_height - BAR_GROUP_HEIGHT / 2
        bars = axes.barh(y, chi2_values, bar_height, color=COLORS[index], label=label)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize="small")
        artists[label] = [bars]
    axes.set_yticks(rows, format_tick_labels(model_names))
    set_bar_rows(axes, len(model_names))
    axes.margins(x=0.15)
    axes.set_xlabel(r"$\chi^2$ against data", loc="right")
    add_legend_above(axes)
    return Drawn(figure, [axes], artists)


def draw_regularization_scan(
    option_name: str,
    option_values: Array,
    errors_by_label: Mapping[str, Array],
    max_bias: Array,
    recommended_value: float,
    *,
    ax: AxesLike | None = None,
) -> Drawn:
    """Draw errors in percent against an option, above the largest bias in standard deviations."""
    figure, [[error_axes], [bias_axes]] = prepare_axes_grid(
        ax, (2, 1), (6.0, 4.9), sharex=True, height_ratios=[3, 1.3]
    )
    artists = {
        label: error_axes.plot(
            option_values, errors, label=label, marker="o", markersize=3, **get_line_style(index)
        )
        for index, (label, errors) in enumerate(errors_by_label.items())
    }
    artists["Largest bias"] = bias_axes.plot(
        option_values, max_bias, "o-", color="black", markersize=3
    )
    bias_axes.axhspan(0, 1, color=BAND_COLOR, linewidth=0, zorder=0)
    for axes in (error_axes, bias_axes):
        label = f"Recommended: {recommended_value:.3g}"
        axes.axvline(recommended_value, linestyle="--", label=label, **REFERENCE_LINE_STYLE)
        if 0 < LOG_SCALE_OPTION_RATIO * option_values.min() < option_values.max():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")

    all_errors = np.array(list(errors_by_label.values()))
    recommended_error = all_errors[:, option_values == recommended_value].max()
    error_axes.set_ylim(0, min(1.35 * all_errors.max(), MAX_SCAN_ERROR_RATIO * recommended_error))
    bias_axes.set_ylim(0, min(max(1.5, 1.1 * max_bias.max()), max(5, 2 * max_bias.min())))
    error_axes.legend(frameon=False, fontsize="small", ncols=2, loc="upper right")
    error_axes.set_ylabel("Mean over the bins [%]", loc="top")
    bias_axes.set_ylabel("Largest bias /\nuncertainty")
    bias_axes.set_xlabel(format_label(option_name), loc="right")
    return Drawn(figure, [error_axes, bias_axes], artists)
