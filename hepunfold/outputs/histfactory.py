"""Export the likelihood as a HistFactory workspace in JSON, for pyhf and cabinetry."""

import json
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from hepunfold.errors import InputError
from hepunfold.likelihood.distributions import ScaledPoissonLikelihood
from hepunfold.likelihood.fit_result import FitResult
from hepunfold.likelihood.interpolation import interpolate_factors
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.model_builder import build_log_posterior
from hepunfold.likelihood.parameters import ParameterKind, ParameterSet
from hepunfold.linalg import to_dense
from hepunfold.matrices import get_values
from hepunfold.methods.initial_estimate import compute_initial_estimate
from hepunfold.methods.profile import Profile
from hepunfold.outputs.atomic_write import atomic_write
from hepunfold.outputs.histfactory_samples import (
    FreeRateExport,
    Sample,
    Variations,
    compute_signal_variations,
    expand_bins,
)
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.families import expand_families
from hepunfold.problem.free_rates import RateParameterization
from hepunfold.typing import Array, DataLike, FilePath, IndexArray, Record
from hepunfold.unfolder import Unfolder

MAX_MODIFIERS = 4_000_000  # about 400 MB of JSON
UPPER_BOUND_SIGMAS = 20  # above the best fit, so that no interval of a signal strength reaches it
NUISANCE_BOUND_SIGMAS = 5  # pyhf's default bound, which is widened by the pull of the parameter
LUMINOSITY_NAME = "lumi"  # reserved by HistFactory
DEFAULT_CHANNEL_NAME = "measured"
# The relative difference from HistFactory's interpolation, which only variations by a factor of
# about ten reach.
MAX_INTERPOLATION_ERROR = 0.01
MIN_EXPECTED_EVENTS = -1e-6  # allows for rounding


def write_histfactory(
    unfolder: Unfolder,
    data: DataLike | Dataset,
    path: FilePath,
    *,
    cov: DataLike | None = None,
) -> dict[str, float]:
    """Write `histfactory_workspace` to a JSON file.

    Returns
    -------
    dict
        For each signal strength ``mu_<flat bin>``, the truth count that corresponds to 1.
    """
    workspace, unit_by_name = _build_workspace(unfolder, unfolder.read(data, cov))
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(workspace), encoding="utf-8")
    return unit_by_name


def histfactory_workspace(
    unfolder: Unfolder, data: DataLike | Dataset, *, cov: DataLike | None = None
) -> Record:
    """Return the likelihood of ``"profile"``, ``"npu"`` or ``"fbu"`` as a pyhf workspace.

    Each measured bin is a channel. Each fitted truth bin is a sample with the signal strength
    ``mu_<flat bin>``: its content divided by that of the simulated truth spectrum, or by an initial
    estimate if there is none. Systematics and backgrounds keep their names, and the statistics of
    the response and of the backgrounds are ``response_stat_<n>`` and ``background_stat_<n>``.
    Factors are ``normsys`` modifiers and additive changes are ``histosys`` modifiers, whose default
    interpolations are the model's. Weighted data are given in effective entries. A free rate is
    the ``normfactor`` ``rate_<background>``, and a systematic that is not fitted is fixed at 0.
    An envelope or replicas have the parameters ``<name>[<member>]``.

    Raises
    ------
    InputError
        If HistFactory cannot express the likelihood: with Gaussian data, regularization, or the
        options `prior` or `bounds`.
    """
    return _build_workspace(unfolder, unfolder.read(data, cov))[0]


def _build_workspace(unfolder: Unfolder, data: Dataset) -> tuple[Record, dict[str, float]]:
    """Return the workspace, and the truth count that corresponds to 1 for each signal strength."""
    _check_options(unfolder)
    problem, rate_by_source = _parameterize_rates(unfolder.get_problem(data), data)
    problem = expand_families(problem, data)
    roounfold_bins = bool(unfolder.options.get("roounfold_bins"))
    method = Profile(problem=problem, seed=unfolder.seed, roounfold_bins=roounfold_bins)
    fit, _ = method.maximize_likelihood(data)
    _check_model(fit)
    parameters = fit.posterior.parameters
    name_by_parameter = _build_exported_names(problem, parameters, rate_by_source)
    units = _compute_strength_units(problem, fit)
    samples = _build_samples(problem, data, fit, name_by_parameter, rate_by_source, units)
    channels, observations = _build_channels(problem, fit, samples)

    strength_names = [name_by_parameter[name] for name in parameters.names[parameters.yield_slice]]
    modifier_names = {
        modifier["name"]
        for channel in channels
        for sample in channel["samples"]
        for modifier in sample["modifiers"]
    }
    nuisance_settings = _build_nuisance_settings(problem, fit, name_by_parameter, rate_by_source)
    parameter_settings = [
        *_build_strength_settings(fit, strength_names, units),
        *(setting for setting in nuisance_settings if setting["name"] in modifier_names),
    ]
    config = {"poi": strength_names[0], "parameters": parameter_settings}
    workspace = {
        "version": "1.0.0",
        "channels": channels,
        "observations": observations,
        "measurements": [{"name": "unfolding", "config": config}],
    }
    return workspace, dict(zip(strength_names, units.tolist(), strict=True))


def _parameterize_rates(
    problem: Problem, data: Dataset
) -> tuple[Problem, dict[str, FreeRateExport]]:
    """Return the problem with a systematic for each free rate, and the rates by its name."""
    if not problem.free_rates:
        return problem, {}
    rates = RateParameterization.from_prefit(problem, data)
    names = [f"rate_{name}" for name in problem.free_rates]
    exports = map(FreeRateExport, names, rates.centers.tolist(), rates.steps.tolist(), strict=True)
    return rates.build_problem(), dict(zip(rates.source_names, exports, strict=True))


def _build_exported_names(
    problem: Problem, parameters: ParameterSet, rate_by_source: Mapping[str, FreeRateExport]
) -> dict[str, str]:
    """Return the workspace's name of each parameter, prefixing systematics whose name is in use."""
    names = {
        name: "mu_" + name.removeprefix("truth_") if is_yield else name
        for name, is_yield in zip(parameters.names, parameters.is_yield, strict=True)
        if name not in parameters.systematic_names
    }
    names |= {source: rate.name for source, rate in rate_by_source.items()}
    reserved_names = {*names.values(), LUMINOSITY_NAME}
    return {
        item.name: f"alpha_{item.name}" if item.name in reserved_names else item.name
        for item in problem.systematics
    } | names


def _compute_strength_units(problem: Problem, fit: FitResult) -> Array:
    """Return the simulated truth of each yield parameter, or its prior scale if there is none."""
    parameters = fit.posterior.parameters
    simulated = np.zeros(parameters.yield_count)
    if problem.has_simulated_truth:
        fitted_truth = problem.simulated_truth[parameters.truth_bin_indices]
        simulated[parameters.truth_bin_columns] = fitted_truth
    return np.where(simulated > 0, simulated, fit.posterior.prior.scale)


def _build_samples(
    problem: Problem,
    data: Dataset,
    fit: FitResult,
    name_by_parameter: Mapping[str, str],
    rate_by_source: Mapping[str, FreeRateExport],
    units: Array,
) -> list[Sample]:
    """Return a sample for each yield parameter, followed by those of the backgrounds."""

    def convert_model(model: Model, names: Container[str]) -> tuple[Variations, list[Sample]]:
        name_by_index = {
            index: name_by_parameter[name]
            for index, name in enumerate(model.parameters.names[model.parameters.nuisance_slice])
            if name in names
        }
        return compute_signal_variations(model, name_by_index), [
            Sample.from_background(term, model, name_by_index) for term in model.backgrounds
        ]

    model, parameters = fit.posterior.model, fit.posterior.parameters
    factors, backgrounds = convert_model(model, {*parameters.names} - {*rate_by_source})
    if unfitted_names := _list_unfitted_systematics(problem, parameters):
        estimate = compute_initial_estimate(problem, data)
        full_model = build_log_posterior(
            problem, data, estimate, is_structured=model.is_structured
        ).model
        unfitted_factors, unfitted_backgrounds = convert_model(full_model, unfitted_names)
        factors = factors.concatenate(unfitted_factors)
        backgrounds = list(
            map(Sample.append_variations, backgrounds, unfitted_backgrounds, strict=True)
        )

    samples = []
    for name, counts in zip(
        parameters.names[parameters.yield_slice], (to_dense(model.response) * units).T, strict=True
    ):
        sample_name = "truth_" + name.removeprefix("truth_")
        samples.append(Sample(sample_name, counts, factors, None, name_by_parameter[name]))
    for term, sample in zip(model.backgrounds, backgrounds, strict=True):
        parts: Sequence[Sample] = [sample]
        for source, rate in rate_by_source.items():
            changes, _ = term.additive_effect.get_coefficients(parameters.names.index(source))
            if changes.any():
                parts = sample.split_free_rate(expand_bins(changes, term, model), rate)
        samples += parts
    return samples


def _list_unfitted_systematics(problem: Problem, parameters: ParameterSet) -> list[str]:
    fitted_names = parameters.systematic_names
    return [item.name for item in problem.systematics if item.name not in fitted_names]


def _build_channels(
    problem: Problem, fit: FitResult, samples: Sequence[Sample]
) -> tuple[list[Record], list[Record]]:
    """Return the workspace's channels and observations, in effective entries."""
    likelihood, bin_indices = fit.posterior.likelihood, fit.posterior.model.measured_bin_indices
    channels: list[Record] = []
    observations: list[Record] = []
    for index, name in enumerate(_build_channel_names(problem, bin_indices)):
        event_weight = float(likelihood.event_weights[index])
        records = (sample.build_record(index, event_weight) for sample in samples)
        if sample_records := list(filter(None, records)):
            channels.append({"name": name, "samples": sample_records})
            observations.append({"name": name, "data": [float(likelihood.observed[index])]})
    return channels, observations


def _build_channel_names(problem: Problem, bin_indices: IndexArray) -> list[str]:
    """Return ``<channel>_<flat bin>``, with leading zeros because pyhf sorts channels by name."""
    names = []
    for channel in problem.channels:
        prefix, bin_count = channel.name or DEFAULT_CHANNEL_NAME, channel.binning.size
        names += [f"{prefix}_{index:0{len(str(bin_count - 1))}}" for index in range(bin_count)]
    return [names[index] for index in bin_indices]


def _build_strength_settings(fit: FitResult, names: list[str], units: Array) -> list[Record]:
    """Return the initial value and the bounds of each signal strength."""
    initial_truth = fit.posterior.prior.scale
    errors = fit.approximation.errors[fit.posterior.parameters.yield_slice]
    max_truth = np.maximum(fit.evaluation.truth[0] + UPPER_BOUND_SIGMAS * errors, 2 * initial_truth)
    return [
        {"name": name, "inits": [initial_value], "bounds": [[0.0, upper_bound]]}
        for name, initial_value, upper_bound in zip(
            names, (initial_truth / units).tolist(), (max_truth / units).tolist(), strict=True
        )
    ]


def _build_nuisance_settings(
    problem: Problem,
    fit: FitResult,
    name_by_parameter: Mapping[str, str],
    rate_by_source: Mapping[str, FreeRateExport],
) -> Iterator[Record]:
    """Yield the settings of free rates, of pulled parameters and of unfitted systematics."""
    parameters = fit.posterior.parameters
    for index, theta in enumerate(fit.evaluation.theta[0].tolist()):
        name = parameters.names[index]
        if rate := rate_by_source.get(name):
            value = rate.center + rate.step * theta
            margin = UPPER_BOUND_SIGMAS * rate.step * float(fit.approximation.errors[index])
            yield {
                "name": rate.name,
                "inits": [value],
                "bounds": [[value - margin, value + margin]],
            }
        elif pull := round(abs(theta)):
            limit = float(pull + NUISANCE_BOUND_SIGMAS)
            yield {"name": name_by_parameter[name], "bounds": [[-limit, limit]]}
    for name in _list_unfitted_systematics(problem, parameters):
        yield {"name": name_by_parameter[name], "fixed": True}


def _check_options(unfolder: Unfolder) -> None:
    if unfolder.method not in ("profile", "npu", "fbu"):
        raise InputError(
            f"method={unfolder.method!r} has no likelihood to export. "
            'Create the unfolder with method="profile".'
        )
    options = unfolder.options
    is_unsupported_by_name = {
        "tau": bool(options.get("tau")),
        "prior": options.get("prior") not in (None, "gamma", "wide", "flat"),
        "bounds": options.get("bounds") is not None,
    }
    for name, is_unsupported in is_unsupported_by_name.items():
        if is_unsupported:
            raise InputError(
                f"HistFactory cannot express the option {name}={options[name]!r}: it has no "
                "penalty or prior on the truth bins. Export an unfolder without this option."
            )


def _check_model(fit: FitResult) -> None:
    model = fit.posterior.model
    if not isinstance(fit.posterior.likelihood, ScaledPoissonLikelihood):
        raise InputError(
            "HistFactory has Poisson bins only, but data with a covariance or with negative bins "
            "have a Gaussian likelihood. Export unweighted or positively weighted counts."
        )
    factor_count = model.parameters.get_slice(ParameterKind.SIGNAL_STAT).stop
    modifier_count = np.count_nonzero(get_values(model.response)) * factor_count
    if modifier_count > MAX_MODIFIERS:
        raise InputError(
            f"The workspace would contain {modifier_count:,} modifiers; the limit is "
            f"{MAX_MODIFIERS:,}. Merge bins, or omit the simulation statistics with "
            "response_errors=None."
        )
    if (min_expected := fit.evaluation.standardized_expected.min()) < MIN_EXPECTED_EVENTS:
        raise InputError(
            f"At the best fit, an empty measured bin expects {min_expected:.2g} events. The model "
            "limits this by a penalty, which HistFactory cannot express. Merge the bins in which "
            "a background has few simulated entries."
        )
    _check_interpolation(model)


def _check_interpolation(model: Model) -> None:
    """Raise an `InputError` if HistFactory's polynomial does not describe a factor."""
    parameters, nodes = model.parameters, np.linspace(-0.8, 0.8, 9)
    for effect in model.signal_effect, *(term.log_effect for term in model.backgrounds):
        for index, name in enumerate(parameters.systematic_names):
            theta = np.outer(nodes, np.arange(parameters.nuisance_count) == index)
            odd, even = effect.get_coefficients(index)
            ratios = interpolate_factors(odd, even, nodes) / effect.compute_factors(theta)
            if np.abs(ratios - 1).max() > MAX_INTERPOLATION_ERROR:
                raise InputError(
                    f"The systematic {name!r} changes a bin by a factor of "
                    f"{np.exp(np.abs(odd) + np.abs(even)).max():.3g}, which HistFactory "
                    "interpolates differently. Merge bins, or pass constrain=False."
                )
