"""Write a self-contained HTML report with the verdicts, results, responses and studies."""

import base64
import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING

import jinja2
import matplotlib as mpl
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from hepunfold import plot
from hepunfold.errors import InputError
from hepunfold.latex import convert_latex_to_unicode
from hepunfold.outputs.atomic_write import atomic_write
from hepunfold.outputs.chi2_table import Predictions, build_chi2_table
from hepunfold.outputs.conversion import (
    UTF8_OPTIONS,
    ResponsesLike,
    StudiesLike,
    label_responses,
    label_results,
    label_studies,
)
from hepunfold.outputs.metadata import build_result_metadata
from hepunfold.outputs.root_histograms import has_writable_covariance
from hepunfold.plot import Drawn
from hepunfold.problem import Dataset
from hepunfold.progress import report_progress
from hepunfold.response import Response
from hepunfold.result import Result, get_estimate
from hepunfold.result.error_bars import has_asymmetric_intervals
from hepunfold.result.printout import build_source_tables, format_bin_columns
from hepunfold.result.summary import (
    MODEL_DEPENDENCE_NOTICE,
    covers_model_dependence,
    describe_diagnostics,
    list_recommendations,
)
from hepunfold.result.titles import format_quantity, format_ylabel
from hepunfold.systematics import BUILTIN_SOURCES
from hepunfold.table import Table
from hepunfold.typing import DataLike, FilePath
from hepunfold.unfolder import Unfolder

if TYPE_CHECKING:
    from hepunfold.parameter_fit import ParameterFit
    from hepunfold.studies import Study

RASTER_DPI = 150  # for the rasterized elements of an SVG, such as large matrices
CORNER_BIN_COUNT = 5  # more panels are illegible at the width of the page
# Figure sizes scale with the font size. A wider figure gets the full width of the page.
MAX_HALF_WIDTH_INCHES_PER_POINT = 0.75

# Takes a caption and a function that draws on ``ax=``.
type _Renderer = Callable[[str, Callable[..., Drawn | None]], _Image]


@dataclass
class _Image:
    caption: str
    data_url: str
    is_wide: bool


@dataclass
class _Section:
    title: str
    images: list[_Image]
    tables: list[Table]
    summary: str = ""
    verdict: str = ""
    recommendations: list[str] = field(default_factory=list)


@report_progress("Drawing the report")
def write_report(
    result: Result | Mapping[str, Result],
    path: FilePath,
    *,
    studies: StudiesLike = (),
    response: ResponsesLike = None,
    unfolder: Unfolder | None = None,
    data: DataLike | Dataset | None = None,
    predictions: Predictions = None,
    fit: ParameterFit | None = None,
    title: str = "Unfolding report",
    experiment: str = "",
    quantity: str | None = None,
    units: str = "",
) -> None:
    """Write one HTML file without scripts or external resources, with the verdicts at the top.

    Parameters
    ----------
    result
        A result, or ``{label: result}``.
    path
        The output file, which is replaced atomically.
    studies
        One or several results of `hepunfold.studies`, in a list or by label.
    response
        The response to show, or ``{channel: response}``. By default, that of `unfolder`.
    unfolder, data
        Those of the first result, to show the data before and after its fit.
    predictions
        As for `hepunfold.plot.spectrum`. A table gives the chi-square of each.
    fit
        The result of `fit_parameters`, to show below the results.
    title
        The heading of the page.
    experiment
        The label above each figure, as for `hepunfold.plot.Drawn.add_label`.
    quantity, units
        The title of the values. By default it names the derivative that a density represents.
    """
    results = label_results(result)
    if (unfolder is None) != (data is None):
        raise InputError("Pass both unfolder and data for the detector-level figures, or neither.")
    responses = label_responses(unfolder.response if unfolder and response is None else response)
    render = partial(_render_image, experiment=experiment)
    input_sections = [_build_response_section(*item, render) for item in responses.items()]
    if unfolder is not None and data is not None:
        main_result = next(iter(results.values()))
        input_sections.insert(0, _build_detector_section(unfolder, data, main_result, render))
    template_source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(template_source, autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(
        title=title,
        result_sections=[
            _build_result_section(
                label, result, predictions, format_ylabel(result, quantity, units), render
            )
            for label, result in results.items()
        ]
        + ([_Section("Parameter fit", [], [fit.to_table()])] if fit else []),
        input_sections=input_sections,
        study_sections=[
            _build_study_section(label, study, render)
            for label, study in label_studies(studies).items()
        ],
        metadata_by_label={
            label: json.dumps(build_result_metadata(result), indent=2, ensure_ascii=False)
            for label, result in results.items()
        },
    )
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(page, **UTF8_OPTIONS)


def _build_result_section(
    label: str, result: Result, predictions: Predictions, quantity: str | None, render: _Renderer
) -> _Section:
    images = _render_result_images(result, predictions, quantity, render)
    binning, diagnostics = result.binning, result.diagnostics
    recommendations = list_recommendations(diagnostics, binning, result.pulls)
    if not covers_model_dependence(list(result.uncertainties), result.group_of):
        recommendations.append(MODEL_DEPENDENCE_NOTICE)
    chi2_tables = filter(None, [build_chi2_table(result, predictions)])
    return _Section(
        f"Result: {label or result.method}",
        images,
        [
            *chi2_tables,
            _build_values_table(result, quantity),
            *build_source_tables(get_estimate(result), result.group_of),
        ],
        " ".join(describe_diagnostics(diagnostics, binning)),
        recommendations=recommendations,
    )


def _build_detector_section(
    unfolder: Unfolder, data: DataLike | Dataset, result: Result, render: _Renderer
) -> _Section:
    draw, images = partial(plot.detector_level, unfolder, unfolder.read(data)), []
    if unfolder.problem.has_simulated_truth:
        images.append(render("The data and the nominal simulation, before the fit.", draw))
    if hasattr(result, "folded"):
        images.append(render("The data and the folded result.", partial(draw, result)))
    return _Section("Detector level", images, [])


def _build_response_section(channel: str, response: Response, render: _Renderer) -> _Section:
    images = [
        render("The migrations from each truth bin.", partial(plot.response, response)),
        render("Efficiency, purity and stability.", partial(plot.efficiency, response)),
    ]
    table = replace(response.to_table().round_cells(), title="Truth bins")
    return _Section(f"Response: {channel}" if channel else "Response", images, [table])


def _build_study_section(label: str, study: Study, render: _Renderer) -> _Section:
    images = [render(study.title, study.plot)] if study.draw else []
    table = replace(study.table.round_cells(), title="Metrics")
    return _Section(label, images, [table], study.summary, study.verdict)


def _build_values_table(result: Result, quantity: str | None) -> Table:
    errors = result.errors.ravel()
    columns = format_bin_columns(result.binning, result.values.ravel(), errors)
    if result.uncertainties and has_asymmetric_intervals(result):
        for header, limits in zip(("68% from", "to"), result.interval(), strict=True):
            columns[header] = format_bin_columns(result.binning, limits.ravel(), errors)["value"]
    return Table(convert_latex_to_unicode(quantity or format_quantity(result)), columns)


def _render_result_images(
    result: Result, predictions: Predictions, quantity: str | None, render: _Renderer
) -> list[_Image]:
    draw_by_caption: dict[str, Callable[..., Drawn]] = {
        "The unfolded spectrum.": partial(plot.spectrum, predictions=predictions, ylabel=quantity)
    }
    if result.uncertainties:
        draw_by_caption["The relative uncertainty, by source or group."] = plot.uncertainties
        if has_writable_covariance(result):
            draw_by_caption["The correlations of the total uncertainty."] = plot.correlation
        if result.uncertainties.keys() - BUILTIN_SOURCES:
            draw_by_caption["The systematics, ranked by their impact."] = plot.pulls
        if hasattr(result, "samples"):
            draw_corner = partial(plot.corner, bins=CORNER_BIN_COUNT)
            draw_by_caption["The posterior around the largest bin."] = draw_corner
    return [render(caption, partial(draw, result)) for caption, draw in draw_by_caption.items()]


def _render_image(caption: str, draw: Callable[..., Drawn | None], experiment: str) -> _Image:
    """Call ``draw(ax=figure)``, and encode the figure as an SVG data URL."""
    figure, stream = Figure(dpi=RASTER_DPI), io.BytesIO()
    drawn = draw(ax=figure)
    if drawn and experiment:
        drawn.add_label(experiment)
    # A fixed salt and no date make the output reproducible.
    with mpl.rc_context({"svg.hashsalt": "hepunfold"}):
        # savefig would render the figure twice: once for the layout, and once for the output.
        FigureCanvasSVG(figure).print_svg(stream, metadata={"Date": None})
    data_url = "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
    is_wide = figure.get_figwidth() > MAX_HALF_WIDTH_INCHES_PER_POINT * mpl.rcParams["font.size"]
    return _Image(caption, data_url, is_wide)
