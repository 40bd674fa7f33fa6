"""Creation of figures and axes, the shared style, and the return type of the plotting functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, Self

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from hepunfold.errors import InputError
from hepunfold.plot.labels import format_label
from hepunfold.typing import Array, FilePath

# The argument `ax`: an empty figure or subfigure, one axes, or a sequence or grid of axes.
type AxesLike = FigureBase | Axes | Sequence[Axes] | Sequence[Sequence[Axes]] | Array
# The values are matplotlib artists and containers, which have no common base class.
type ArtistsByLabel = dict[str, list[Any]]
# Keyword arguments of a matplotlib function.
type Style = dict[str, Any]

# Seven colors of Petroff's ten-color sequence (arXiv:2107.02270), which is accessible with color
# vision deficiency. The second and third are swapped.
COLORS = "#3f90da", "#bd1f01", "#ffa90e", "#832db6", "#a96b59", "#b9ac70", "#92dadd"
LINE_STYLES = "-", "--", "-.", ":"
REFERENCE_LINE_STYLE: Style = {"color": "0.3", "linewidth": 0.8}
REFERENCE_FONT_SIZE = 10  # in points; all sizes in this package are for this font size
DEFAULT_DPI = 150


@dataclass(frozen=True, eq=False)
class Drawn:
    """The matplotlib objects that a plotting function created or used.

    Attributes
    ----------
    figure
        The figure, or the subfigure that was passed as ``ax``.
    axes
        The axes that were drawn on.
    artists
        For each label, its artists in the order of the axes.
    """

    figure: FigureBase
    axes: list[Axes]
    artists: ArtistsByLabel

    def add_label(self, experiment: str) -> Self:
        """Write an experiment's label above the panels, and return this object.

        In ``"CMS Preliminary, 138 fb^{-1} (13 TeV)"``, the first word is bold, the others before
        the first comma are italic, and the text after it is aligned to the right.
        """
        title, _, conditions = experiment.partition(",")
        name, _, status = title.strip().partition(" ")
        style: Style = {"textcoords": "offset fontsize", "va": "baseline"}
        # The other texts are placed relative to the name, so only it needs room in the layout.
        name_text = self.axes[0].annotate(
            format_label(name),
            (0, 1),
            (0, 0.35),
            "axes fraction",
            size="large",
            weight="bold",
            **style,
        )
        style |= {"in_layout": False, "annotation_clip": False}
        baseline = self.axes[0].transAxes
        self.axes[0].annotate(
            format_label(status),
            (1, 1),
            (0.3, 0.42),
            (name_text, baseline),
            style="italic",
            **style,
        )
        right_axes = max(self.axes, key=lambda axes: axes.get_position().x1)
        self.axes[0].annotate(
            format_label(conditions.strip()),
            (1, 1),
            (0, 0.42),
            (right_axes.transAxes, baseline),
            ha="right",
            **style,
        )
        self.axes[0].yaxis.offsetText.set(ha="right", x=-0.015)  # moves the power of ten aside
        return self

    def save(self, path: FilePath | IO[bytes] | IO[str], **options: object) -> None:
        """Write the figure in the format of the suffix of `path`; `options` go to ``savefig``."""
        figure: Any = self.figure
        figure.savefig(path, **{"dpi": DEFAULT_DPI} | options)


def get_font_scale() -> float:
    """Return the factor on all sizes; experiments' styles use much larger fonts and figures."""
    return mpl.rcParams["font.size"] / REFERENCE_FONT_SIZE


def get_line_style(index: int) -> Style:
    """Return the color and line style of curve `index`."""
    return {"color": get_color(index), "linestyle": LINE_STYLES[index % len(LINE_STYLES)]}


def get_color(index: int) -> str:
    """Return the color of curve `index`."""
    return COLORS[index % len(COLORS)]


def list_user_axes(ax: AxesLike | None) -> list[Axes]:
    """Return the axes in `ax` as a flat list, which is empty for None or a figure."""
    return [] if ax is None or isinstance(ax, FigureBase) else list(np.ravel(np.asarray(ax)))


def prepare_figure(ax: AxesLike | None, size: tuple[float, float]) -> FigureBase:
    """Return the figure `ax` or a new pyplot figure. An empty one is resized to `size` inches."""
    if isinstance(ax, FigureBase):
        figure = ax
    else:
        import matplotlib.pyplot as plt

        figure = plt.figure()
    if isinstance(figure, Figure) and not figure.axes:
        figure.set_size_inches(size[0] * get_font_scale(), size[1] * get_font_scale())
        figure.set_layout_engine("constrained")
    return figure


def prepare_axes_grid(
    ax: AxesLike | None,
    shape: tuple[int, int] = (1, 1),
    size: tuple[float, float] = (6.0, 4.2),
    **subplot_options: Any,
) -> tuple[FigureBase, Array]:
    """Return a figure and an array of axes of `shape`: those in `ax`, or else new ones."""
    row_count, column_count = shape
    if user_axes := list_user_axes(ax):
        if len(user_axes) != row_count * column_count:
            raise InputError(
                f"This figure has {row_count} by {column_count} panels, but ax holds "
                f"{len(user_axes)} axes. Pass one for each panel, or a matplotlib figure."
            )
        return user_axes[0].figure, np.array(user_axes).reshape(shape)
    figure = prepare_figure(ax, size)
    grid = figure.subplots(row_count, column_count, squeeze=False, **subplot_options)
    for axes in grid.flat:
        set_inward_ticks(axes)
    return figure, grid


def set_inward_ticks(axes: Axes) -> None:
    """Put major and minor ticks inside all four sides, as is usual in particle physics."""
    axes.tick_params(which="both", direction="in", top=True, right=True)
    axes.minorticks_on()


def add_legend_above(axes: Axes) -> None:
    """Add a legend of two columns above the axes, where it cannot overlap any bar."""
    axes.legend(frameon=False, fontsize="small", ncols=2, loc="lower left", bbox_to_anchor=(0, 1))


def set_bar_rows(axes: Axes, row_count: int) -> None:
    """Set the y axis of a horizontal bar chart, with row 0 at the top."""
    axes.set_ylim(row_count - 0.4, -0.6)
    axes.yaxis.minorticks_off()
