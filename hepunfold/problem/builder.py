"""Build and validate a `Problem` from the arguments of `Unfolder`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError, check_choice
from hepunfold.inputs.root_files import cache_open_files
from hepunfold.inputs.variances import check_unweighted_counts, detect_fractional_counts
from hepunfold.matrices import get_values
from hepunfold.problem.background import BackgroundsLike, read_backgrounds, read_control_binning
from hepunfold.problem.channel import create_channels
from hepunfold.problem.fake_models import FAKE_MODELS
from hepunfold.problem.free_rates import read_free_rates
from hepunfold.problem.luminosity import LuminositiesLike, apply_luminosities
from hepunfold.problem.problem import Problem
from hepunfold.problem.systematics_reader import SystematicsLike, resolve_systematics
from hepunfold.response import MigrationCounts, Response

# A response, or one for each channel. A control region has None.
type ResponsesLike = Response | Mapping[str, Response | None]

RESPONSE_ERROR_MODELS = "full", "cells", None


def build_problem(
    response: ResponsesLike,
    background: BackgroundsLike | None,
    systematics: SystematicsLike | None,
    free_rates: str | Iterable[str] = (),
    luminosity: LuminositiesLike | None = None,
) -> Problem:
    """Combine the responses of all channels with their backgrounds and systematics."""
    responses_by_name = dict(response) if isinstance(response, Mapping) else {"": response}
    given_responses = {name: item for name, item in responses_by_name.items() if item is not None}
    _check_responses(given_responses)
    truth_binning = next(iter(given_responses.values())).truth_binning
    with cache_open_files():
        responses = [
            _build_control_response(item, name, background, truth_binning)
            if item is None
            or not (item.simulation.has_matched_entries or item.simulation.fakes.any())
            else item
            for name, item in responses_by_name.items()
        ]
        has_simulated_truth = all(item.has_simulated_truth for item in responses)
        channels = create_channels(
            list(responses_by_name),
            [item.measured_binning for item in responses],
            [item.simulation for item in responses],
            [float(not item.simulation.is_empty) for item in responses],
        )
        backgrounds = {} if background is None else read_backgrounds(background, channels)
        problem = Problem(truth_binning, channels, has_simulated_truth, backgrounds)
        if free_rates:
            problem = replace(problem, free_rates=read_free_rates(free_rates, problem))
        if luminosity is not None:
            problem = apply_luminosities(problem, luminosity)
        resolved_systematics = resolve_systematics(systematics or (), responses, problem)
    return replace(problem, systematics=resolved_systematics) if resolved_systematics else problem


def _build_control_response(
    response: Response | None, name: str, background: BackgroundsLike | None, truth_binning: Binning
) -> Response:
    """Return an empty response for a channel in which no simulated entry is measured."""
    if response is None:
        return Response.empty(read_control_binning(background, name), truth_binning)
    return Response.empty(response.measured_binning, truth_binning)


def _check_responses(responses: Mapping[str, Response]) -> None:
    if not responses or not all(isinstance(response, Response) for response in responses.values()):
        raise InputError("The response must be a hu.Response, or a dict of them by channel.")
    (_, first_response), *other_items = responses.items()
    for name, response in other_items:
        if not response.truth_binning.matches(first_response.truth_binning):
            raise InputError(
                f"The channel {name!r} has the truth bins {response.truth_binning}, but the first "
                f"has {first_response.truth_binning}. All channels measure one truth spectrum."
            )
        first_response.truth_binning.check_axis_names(
            response.truth_binning.axes, f"The truth of the channel {name!r}"
        )


def validate_problem(problem: Problem) -> Problem:
    """Check the options and the responses, and return a problem whose variances are usable."""
    check_choice("response_errors", problem.response_errors, RESPONSE_ERROR_MODELS)
    check_choice("fake_model", problem.fake_model_name, FAKE_MODELS)
    if not problem.truth_bin_mask.any():
        raise InputError("The response has no matched entries. Fill it before unfolding.")
    if not problem.response_errors:
        return problem
    simulations = tuple(
        _complete_variances(simulation, problem.response_errors)
        for simulation in problem.simulations
    )
    if simulations == problem.simulations:
        return problem  # with its cached arrays
    channels = tuple(
        replace(channel, simulation=simulation)
        for channel, simulation in zip(problem.channels, simulations, strict=True)
    )
    return replace(problem, channels=channels)


def _complete_variances(simulation: MigrationCounts, response_errors: str) -> MigrationCounts:
    """Replace unknown variances by Poisson variances, and implausible ones by zero."""
    name = "The migration matrix"
    counts, variances = get_values(simulation.counts), get_values(simulation.count_variances)
    if simulation.has_unknown_variances:
        sumw, sumw2 = simulation.sumw, simulation.sumw2
        check_unweighted_counts(sumw[np.isnan(sumw2)], name, ", or pass response_errors=None")
        return simulation.replace_cells(sumw, np.where(np.isnan(sumw2), np.abs(sumw), sumw2))
    if response_errors == "full" and detect_fractional_counts(counts, variances, name):
        return simulation.remove_variances()
    return simulation
