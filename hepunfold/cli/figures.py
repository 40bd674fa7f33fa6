"""Draw and save the figures of an analysis. No display is needed."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import hepunfold as hu
from hepunfold.cli.flags import NAMED_FIGURE_KINDS
from hepunfold.cli.pipeline import Measurement
from hepunfold.cli.schema import AnalysisConfig
from hepunfold.outputs.atomic_write import atomic_write
from hepunfold.result.titles import format_ylabel
from hepunfold.typing import FilePath

if TYPE_CHECKING:
    from hepunfold.plot import Drawn

FIGURE_KINDS = "plot", *NAMED_FIGURE_KINDS


def write_analysis_figure(
    kind: str, path: str, config: AnalysisConfig, measurement: Measurement
) -> None:
    """Write the figure `kind`, one of `FIGURE_KINDS`, of the main result."""
    result, unfolder, data = measurement.main_result, measurement.unfolder, measurement.data
    write = partial(write_figure, path, experiment=config.experiment)
    match kind:
        case "plot":
            ylabel = format_ylabel(result, config.result.quantity, config.result.units)
            write(hu.plot.spectrum, result, measurement.predictions, ylabel=ylabel)
        case "detector_level":
            write(hu.plot.detector_level, unfolder, data, result)
        case "prefit":
            write(hu.plot.detector_level, unfolder, data)
        case "uncertainties":
            write(hu.plot.uncertainties, result)
        case "correlation":
            write(hu.plot.correlation, result)
        case "migration":
            write(hu.plot.response, measurement.response)


def write_figure(
    path: FilePath,
    draw: Callable[..., Drawn],
    *arguments: object,
    experiment: str = "",
    **options: object,
) -> None:
    """Save the figure that `draw`, a function of `hepunfold.plot`, makes of `arguments`."""
    from matplotlib.figure import Figure

    drawn = draw(*arguments, ax=Figure(), **options)
    if experiment:
        drawn.add_label(experiment)
    with atomic_write(path) as temporary_path:
        drawn.save(temporary_path)
