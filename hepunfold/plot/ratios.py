"""Figures of learned likelihood ratios: the three diagnostics, and the contours of a fit."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hepunfold.plot.figure import (
    LINE_STYLES,
    AxesLike,
    Drawn,
    Style,
    get_color,
    get_line_style,
    prepare_axes_grid,
)
from hepunfold.plot.labels import format_label
from hepunfold.statistics import ONE_SIGMA

if TYPE_CHECKING:
    from hepunfold.ratios import CalibrationCurve, Fit, ReferenceScans, Roc

TWO_SIGMA = 0.9545  # the probability within two standard deviations of a normal distribution
MARKERS = "osD^"
_REFERENCE_STYLE: Style = {"color": "0.5", "linewidth": 0.8, "zorder": 0}


def calibration(
    curves: CalibrationCurve | Mapping[str, CalibrationCurve], *, ax: AxesLike | None = None
) -> Drawn:
    """Draw one `calibration_curve`, or several by label, above its difference from the diagonal."""
    figure, [[main_axes], [difference_axes]] = prepare_axes_grid(
        ax, (2, 1), (5.0, 5.5), sharex=True, height_ratios=[2, 1]
    )
    artists = {}
    for index, (label, curve) in enumerate(_ensure_mapping(curves, "Classifier").items()):
        style = {"fmt": MARKERS[index % len(MARKERS)], "markersize": 3, "color": get_color(index)}
        legend_label = f"{format_label(label)}, p = {curve.p_value:.2g}"
        predicted, observed, errors = curve.predicted, curve.observed, curve.errors
        artists[label] = [
            main_axes.errorbar(predicted, observed, errors, label=legend_label, **style),
            difference_axes.errorbar(predicted, observed - predicted, errors, **style),
        ]
    main_axes.plot([0, 1], [0, 1], **_REFERENCE_STYLE)
    difference_axes.axhline(0, **_REFERENCE_STYLE)
    main_axes.set(xlim=(0, 1), ylim=(0, 1), ylabel="Observed fraction of the numerator")
    difference_axes.set(xlabel="Predicted fraction, r / (1 + r)", ylabel="Difference")
    main_axes.legend(frameon=False)
    return Drawn(figure, [main_axes, difference_axes], artists)


def roc(curves: Roc | Mapping[str, Roc], *, ax: AxesLike | None = None) -> Drawn:
    """Draw one `adversary_roc`, or several by label. Exact weights give the diagonal."""
    figure, [[axes]] = prepare_axes_grid(ax, size=(5.0, 4.8))
    artists = {}
    for index, (label, curve) in enumerate(_ensure_mapping(curves, "Adversary").items()):
        legend_label = f"{format_label(label)}, AUC = {curve.auc:.3f} ± {curve.error:.3f}"
        style = get_line_style(index)
        artists[label] = axes.plot(curve.original, curve.target, label=legend_label, **style)
    axes.plot([0, 1], [0, 1], **_REFERENCE_STYLE)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.set(
        xlabel="Fraction of the original that passes", ylabel="Fraction of the target that passes"
    )
    axes.legend(frameon=False, loc="lower right")
    return Drawn(figure, [axes], artists)


def references(scans: ReferenceScans, *, ax: AxesLike | None = None) -> Drawn:
    """Draw the scans of `reference_independence`, which coincide for an exact ratio."""
    figure, [[axes]] = prepare_axes_grid(ax)
    artists = {
        label: axes.plot(scans.values, deviance, label=format_label(label), **get_line_style(index))
        for index, (label, deviance) in enumerate(scans.deviances.items())
    }
    for sigmas in (1, 2):
        axes.axhline(sigmas**2, **_REFERENCE_STYLE)
    axes.set(xlabel=format_label(scans.parameter), ylabel=r"$-2\,\Delta\log L$", ylim=(0, None))
    axes.legend(frameon=False, loc="upper center")
    return Drawn(figure, [axes], artists)


def contours(
    fits: Fit | Mapping[str, Fit],
    first: int | str = 0,
    second: int | str = 1,
    *,
    levels: Sequence[float] = (ONE_SIGMA, TWO_SIGMA),
    ax: AxesLike | None = None,
) -> Drawn:
    """Draw the best-fit point and the profile-likelihood contours of two parameters.

    Parameters
    ----------
    fits
        One fit, or several by label.
    first, second
        The index or name of the parameter on the x axis and on the y axis.
    levels
        The confidence level of each contour.
    ax
        None for a new figure, an empty figure, or axes.
    """
    figure, [[axes]] = prepare_axes_grid(ax, size=(5.5, 4.8))
    artists = {}
    for fit_index, (label, fit) in enumerate(_ensure_mapping(fits, "Fit").items()):
        x_index, y_index, color = fit.index(first), fit.index(second), get_color(fit_index)
        best_fit = fit.values[[x_index, y_index]]
        artists[label] = axes.plot(*best_fit, "o", color=color, label=format_label(label))
        for level, line_style in zip(levels, np.resize(LINE_STYLES, len(levels)), strict=True):
            x, y = fit.contour(x_index, y_index, level).T
            level_label = f"{level:.1%}" if fit_index == 0 else None
            artists[label] += axes.plot(x, y, color=color, linestyle=line_style, label=level_label)
        axes.set(xlabel=format_label(fit.names[x_index]), ylabel=format_label(fit.names[y_index]))
    axes.margins(0.1, 0.2)
    axes.legend(frameon=False, loc="upper center", ncols=3)
    return Drawn(figure, [axes], artists)


def _ensure_mapping[Item](
    items: Item | Mapping[str, Item], default_label: str
) -> Mapping[str, Item]:
    return items if isinstance(items, Mapping) else {default_label: items}
