"""Run the analysis that a configuration describes: read, unfold, run studies, postprocess."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import hepunfold as hu
from hepunfold.binning import Binning
from hepunfold.cli.added_uncertainties import add_uncertainties
from hepunfold.cli.builders import (
    build_binning,
    build_histogram,
    build_response,
    load_object,
    read_stored_histogram,
)
from hepunfold.cli.dry_run import is_dry_run, skip_tree_entries
from hepunfold.cli.input_schema import TreeHistogramConfig
from hepunfold.cli.schema import AnalysisConfig, ChannelConfig, PostprocessingConfig
from hepunfold.cli.systematics import build_systematics, declare_systematic
from hepunfold.cli.theory import (
    ReadPrediction,
    check_prediction_bins,
    prepare_fit,
    read_predictions,
    read_truth_counts,
)
from hepunfold.covariance import FactoredCovariance
from hepunfold.inputs.root_files import cache_open_files
from hepunfold.matrices import build_matrix
from hepunfold.outputs.chi2_table import build_chi2_table
from hepunfold.outputs.metadata import get_library_versions
from hepunfold.outputs.redaction import redact_paths
from hepunfold.outputs.store import is_saved_object
from hepunfold.problem import Dataset
from hepunfold.problem.background import read_control_binning
from hepunfold.problem.dataset_reader import read_dataset
from hepunfold.progress import report_progress
from hepunfold.result import Estimate, build_summary_table, get_estimate, replace_estimate
from hepunfold.result.summary import MODEL_DEPENDENCE_NOTICE, covers_model_dependence
from hepunfold.typing import Array, HistogramLike, Record
from hepunfold.unfolder import PROBLEM_FIELD_BY_OPTION

if TYPE_CHECKING:
    from hepunfold.parameter_fit import ParameterFit
    from hepunfold.studies import Study

# One response, or one for each channel.
type Responses = hu.Response | dict[str, hu.Response]

RESPONSE_OPTIONS_OF_STUDIES = "sample", "reweighted"  # their paths can name a saved Response


@dataclass
class Measurement:
    """The objects from which the outputs are written. The first result is the main one.

    A derived or joined result has no unfolder, response or data. It is saved with its
    `other_results`, and HEPData gets its `published_results`.
    """

    unfolder: hu.Unfolder | None
    response: Responses | None
    data: Dataset | None
    results: dict[str, hu.Result]
    studies: dict[str, Study]
    predictions: dict[str, hu.Prediction | hu.Result]
    provenance: Record
    other_results: dict[str, hu.Result] = field(default_factory=dict)
    published_results: dict[str, hu.Result] = field(default_factory=dict)
    fit: ParameterFit | None = None

    @property
    def main_result(self) -> hu.Result:
        """The result of the first method."""
        return next(iter(self.results.values()))

    @property
    def has_failed_study(self) -> bool:
        """True if any study has the verdict "failed"."""
        return any(study.passed is False for study in self.studies.values())

    def format_summary(self, max_bin_count: int | None) -> str:
        """Format the main result and the verdicts as plain text."""
        result = self.main_result
        lines = [build_summary_table(result).text(max_bin_count)]
        if not covers_model_dependence(list(result.uncertainties), result.group_of):
            lines.append(MODEL_DEPENDENCE_NOTICE)
        if chi2_table := build_chi2_table(result, self.predictions):
            lines += ["", chi2_table.text()]
        if self.fit:
            lines += ["", repr(self.fit)]
        if self.studies:
            lines.append("")
        width = max((len(study.verdict) for study in self.studies.values()), default=0)
        for name, study in self.studies.items():
            lines.append(f"{study.verdict:>{width}}  {name}: {study.summary}")
        return "\n".join(lines)


class _Inputs(NamedTuple):
    response: Responses
    unfolders: dict[str, hu.Unfolder]
    data: Dataset
    predictions: dict[str, ReadPrediction]
    run_fit: Callable[[Dataset], ParameterFit] | None


def _read_inputs(config: AnalysisConfig) -> _Inputs:
    """Read and validate everything that the unfolding needs."""
    if config.unfolder:
        response, unfolders, data = *_load_unfolders(config), None
    else:
        response, unfolders, data = _build_unfolders(config)
    main_unfolder = next(iter(unfolders.values()))
    if data is None or data.is_asimov:  # Asimov data close only in the model that folded them
        data = _read_data(config, main_unfolder)
    predictions = read_predictions(config, main_unfolder.problem)
    run_fit = prepare_fit(config.fit, main_unfolder) if config.fit else None
    if config.outputs.histfactory:
        hu.histfactory_workspace(main_unfolder, data)  # fail early if the export is unsupported
    return _Inputs(response, unfolders, data, predictions, run_fit)


@cache_open_files()
def build_placeholder_measurement(config: AnalysisConfig) -> Measurement:
    """Validate the inputs without reading entries of trees, and postprocess a placeholder."""
    with skip_tree_entries():
        response, unfolders, data, predictions, _ = _read_inputs(config)
    label, unfolder = next(iter(unfolders.items()))
    results = {label: _build_placeholder_result(unfolder, config.result)}
    check_prediction_bins(predictions, results[label])
    return Measurement(unfolder, response, data, results, studies={}, predictions={}, provenance={})


def _build_placeholder_result(unfolder: hu.Unfolder, config: PostprocessingConfig) -> hu.Result:
    return build_placeholder_result(unfolder.problem.truth_binning, unfolder.method, config)


def build_placeholder_result(
    binning: Binning, method: str, config: PostprocessingConfig
) -> hu.Result:
    """Postprocess a result of ones, which validates `config` before the unfolding."""
    diagonal, shape = np.arange(binning.size), (binning.size, binning.size)
    identity = build_matrix(diagonal, diagonal, np.ones(binning.size), shape)
    estimate = Estimate(np.ones(binning.size), {"data": FactoredCovariance.from_factor(identity)})
    result = add_uncertainties(hu.Result(binning, estimate, method), config.uncertainties)
    return finalize_result(result, config, {})


@cache_open_files()
def run_analysis(config: AnalysisConfig) -> Measurement:
    """Unfold with each method and run the studies. All inputs are read and validated first."""
    response, unfolders, data, read_spectra, run_fit = _read_inputs(config)
    main_label, main_unfolder = next(iter(unfolders.items()))
    if config.result.project or config.result.normalize_per or config.result.uncertainties:
        _build_placeholder_result(
            main_unfolder, config.result
        )  # fail early for a wrong axis or shift
    if config.outputs.hepdata:
        from hepunfold.outputs.hepdata import check_bin_count

        check_bin_count(_build_placeholder_result(main_unfolder, config.result).binning.size)
    if any(not isinstance(item, np.ndarray) for item in read_spectra.values()):
        check_prediction_bins(read_spectra, _build_placeholder_result(main_unfolder, config.result))
    provenance = build_provenance(config)

    results = {}
    for label, unfolder in unfolders.items():
        with report_progress(f"Method {label}"):
            results[label] = unfolder.unfold(data)
    studies = _run_studies(config, main_unfolder, data, dict(list(results.items())[1:]))
    for name, study in studies.items():
        if config.studies[name].get("uncertainty"):
            results[main_label] = hu.studies.with_uncertainty(results[main_label], study, name=name)

    fit = run_fit(data) if run_fit else None
    provenance["versions"] = get_library_versions()  # with those that the methods imported
    predictions = _transform_predictions(read_spectra, results[main_label], config.result)
    final_results = {
        label: finalize_result(
            add_uncertainties(result, config.result.uncertainties), config.result, provenance
        )
        for label, result in results.items()
    }
    return Measurement(
        main_unfolder, response, data, final_results, studies, predictions, provenance, fit=fit
    )


def build_provenance(config: AnalysisConfig) -> Record:
    """Return the library versions, the checksums of the inputs, and the configuration."""
    return {
        "versions": get_library_versions(),
        "inputs": redact_paths(config.checksums),
        "configuration": redact_paths(config.raw_config),
    }


def _load_unfolders(config: AnalysisConfig) -> tuple[Responses, dict[str, hu.Unfolder]]:
    """Return the response of the saved unfolder, and a copy of the unfolder for each method."""
    assert config.unfolder
    saved_unfolder = load_object(config.unfolder, hu.Unfolder)
    channel_names = list(saved_unfolder.problem.channel_names)
    if (channel_names or [""]) != list(config.channel_by_name):
        raise hu.InputError(
            f"channels must list those of the saved unfolder, in order: {channel_names or 'none'}."
        )
    unfolders = {
        label or saved_unfolder.method: saved_unfolder.replace(seed=config.seed, **options)
        for label, options in config.unfolder_options_by_label.items()
    }
    return saved_unfolder.response, unfolders


def _build_unfolders(
    config: AnalysisConfig,
) -> tuple[Responses, dict[str, hu.Unfolder], Dataset | None]:
    """Return the response, an unfolder for each method, and the data if the bins depend on them."""
    signal_responses = {
        name: _build_channel_response(config, channel)
        for name, channel in config.channel_by_name.items()
        if channel.response
    }
    truth_binning = next(iter(signal_responses.values())).truth_binning
    responses, backgrounds = {}, {}
    for name, channel in config.channel_by_name.items():
        response = responses[name] = (
            signal_responses[name]
            if channel.response
            else hu.Response.empty(_build_control_binning(config, name), truth_binning)
        )
        backgrounds[name] = {
            label: build_histogram(background, response.measured_binning, f"background {label}")
            for label, background in channel.background.items()
        }
    data = None
    if config.optimize_binning and not is_dry_run.get():
        truth_binning, data = _optimize_truth_binning(config, responses, backgrounds)
        responses = {name: item.rebin(truth=truth_binning) for name, item in responses.items()}
        signal_responses = {name: responses[name] for name in signal_responses}
    # By channel name. The key None has the systematics that apply to all channels.
    systematics = {
        name or None: build_systematics(channel, responses[name], config.systematics)
        for name, channel in config.channel_by_name.items()
    }
    if config.channels:
        systematics[None] = [
            declare_systematic(name, systematic) for name, systematic in config.systematics.items()
        ]
    unfolders = {
        label: hu.Unfolder(
            _unwrap_unnamed_channel(responses),
            background=_unwrap_unnamed_channel(backgrounds),
            systematics=systematics,
            free_rates=config.free_rates,
            luminosity=config.luminosity or None,
            seed=config.seed or 0,
            **options,
        )
        for label, options in config.unfolder_options_by_label.items()
    }
    return _unwrap_unnamed_channel(signal_responses), unfolders, data


def _optimize_truth_binning(
    config: AnalysisConfig,
    responses: dict[str, hu.Response],
    backgrounds: dict[str, dict[str, HistogramLike]],
) -> tuple[Binning, Dataset]:
    """Return the merged truth bins, and the data for which they meet the limits."""
    assert config.optimize_binning
    # Of the methods that accept control regions, this one is the cheapest to set up.
    unfolder = hu.Unfolder(
        _unwrap_unnamed_channel(responses),
        "profile",
        background=_unwrap_unnamed_channel(backgrounds),
        luminosity=config.luminosity or None,
        shape_correction=False,
        **{key: config.options[key] for key in config.options.keys() & PROBLEM_FIELD_BY_OPTION},
    )
    data, limits = _read_data(config, unfolder), config.optimize_binning
    return hu.optimize_binning(unfolder, data, **limits.model_dump(exclude_none=True)), data


def _build_channel_response(config: AnalysisConfig, channel: ChannelConfig) -> hu.Response:
    assert channel.response  # the schema requires it
    flow = channel.response[0].flow
    measured_config = channel.measured_binning or config.measured_binning or config.binning
    truth_config = config.truth_binning or config.binning
    return build_response(
        channel.response,
        build_binning(measured_config, flow is True),
        build_binning(truth_config, bool(flow)),
    )


def _build_control_binning(config: AnalysisConfig, name: str) -> Binning:
    """Return the bins of a control region: its own, or else those of its first background."""
    channel = config.channels[name]
    label, background = next(iter(channel.background.items()))
    is_filled = isinstance(background, TreeHistogramConfig)
    shared_config = (config.measured_binning or config.binning) if is_filled else None
    if binning := build_binning(channel.measured_binning or shared_config):
        return binning
    if isinstance(background, TreeHistogramConfig):
        raise hu.InputError(f"The control region {name!r} needs a measured_binning to be filled.")
    return read_control_binning({name: read_stored_histogram(background, label)}, name)


def _unwrap_unnamed_channel[Value](by_channel: dict[str, Value]) -> Value | dict[str, Value]:
    """Return the value of a single unnamed channel without its key, as `Unfolder` expects."""
    return by_channel.get("", by_channel)


def _read_data(config: AnalysisConfig, unfolder: hu.Unfolder) -> Dataset:
    if config.asimov:
        truth = config.asimov.truth
        counts = unfolder.problem.simulated_truth
        if truth is not None:
            counts = read_truth_counts(truth, unfolder.problem.truth_binning, "truth of asimov")[0]
        is_unknown = truth is None and not unfolder.problem.has_simulated_truth
        return unfolder.build_asimov_data(None if is_unknown else config.asimov.scale * counts)
    histograms = {}
    channel_configs = config.channel_by_name.items()
    for (name, channel), problem_channel in zip(
        channel_configs, unfolder.problem.channels, strict=True
    ):
        assert channel.data  # the schema requires it
        histograms[name] = build_histogram(channel.data, problem_channel.binning, "data")
    cov_by_channel = {name: channel.cov for name, channel in config.channels.items() if channel.cov}
    if config.cov and cov_by_channel:
        raise hu.InputError(
            f"cov is specified both at the top level and in the channels {list(cov_by_channel)}. "
            "Remove one of the two."
        )
    data, cov = _unwrap_unnamed_channel(histograms), config.cov or cov_by_channel or None
    if is_dry_run.get():  # the rates of placeholders say nothing about the luminosities
        return read_dataset(data, cov, unfolder.problem)
    return unfolder.read(data, cov)


def _run_studies(
    config: AnalysisConfig,
    unfolder: hu.Unfolder,
    data: Dataset,
    other_results: dict[str, hu.Result],
) -> dict[str, Study]:
    """Run the studies on the main method. By default, `compare` uses `other_results`."""
    studies = {}
    for name, configured_options in config.studies.items():
        options = {key: value for key, value in configured_options.items() if key != "uncertainty"}
        for key in options.keys() & RESPONSE_OPTIONS_OF_STUDIES:
            if is_saved_object(str(options[key])):
                options[key] = load_object(options[key], hu.Response)
        if name == "compare" and other_results:
            options.setdefault("methods", other_results)
        studies[name] = hu.studies.STUDIES[name](unfolder, data, **options)
    return studies


def _transform_result(result: hu.Result, config: PostprocessingConfig) -> hu.Result:
    """Apply the projection, the luminosity and the normalization, but not the bin widths."""
    if config.project:
        result = result.project(*config.project)
    if config.luminosity:
        result = result.cross_section(config.luminosity.value, config.luminosity.uncertainty)
    if config.normalize or config.normalize_per:
        result = result.normalized(config.normalize_per)
    return result


def _transform_predictions(
    predictions: dict[str, ReadPrediction], result: hu.Result, config: PostprocessingConfig
) -> dict[str, hu.Prediction | hu.Result]:
    """Transform those that are truth counts like `result`, over its measured bins."""

    def transform_counts(counts: Array) -> hu.Result:
        measured_counts = counts * np.isfinite(result.values.ravel())
        final = finalize_result(replace_estimate(result, Estimate(measured_counts)), config, {})
        # The uncertainty of the luminosity belongs to the data, not to the prediction.
        return replace_estimate(final, Estimate(get_estimate(final).values))

    return {
        label: transform_counts(item) if isinstance(item, np.ndarray) else item
        for label, item in predictions.items()
    }


def finalize_result(
    result: hu.Result, config: PostprocessingConfig, provenance: Record
) -> hu.Result:
    """Apply the transformations of `config`, and record `provenance` in the settings."""
    result = _transform_result(result, config)
    if config.density:
        result = result.density()
    return replace(result, settings={**result.settings, "provenance": provenance})
