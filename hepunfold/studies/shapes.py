"""Alternative shapes of the truth spectrum, as weights on the simulated truth bins."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeIs, cast

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning import Binning
from hepunfold.errors import InputError, check_open_interval
from hepunfold.inputs import read_bins
from hepunfold.linalg import safe_divide
from hepunfold.problem import Problem
from hepunfold.response import Response
from hepunfold.typing import Array, HistogramLike

BUMP_WIDTH = 0.3  # of the default Gaussian bump, on an axis from -1 to 1


@dataclass(frozen=True, eq=False)
class TruthWeights:
    """A weight for each flat truth bin. A plain array would be interpreted as a spectrum."""

    values: Array


# A response, or one for each channel.
type SimulationLike = Response | Mapping[str, Response]
# A truth spectrum of any scale, a weight function of the bin centers, or another simulation.
type ShapeLike = HistogramLike | Callable[..., ArrayLike] | SimulationLike | TruthWeights
# One shape, or several by label.
type ShapesLike = ShapeLike | Mapping[str, ShapeLike]


def is_simulation(shape: object) -> TypeIs[SimulationLike]:
    """Return True if `shape` is a response, or a mapping of responses."""
    candidates = shape.values() if isinstance(shape, Mapping) else [shape]
    return isinstance(next((item for item in candidates if item is not None), None), Response)


def replace_responses(problem: Problem, simulation: SimulationLike) -> Problem:
    """Return `problem` with the responses of another sample, and without systematics."""
    channel_names = [channel.name for channel in problem.channels if channel.has_signal]
    responses: dict[Any, Response] = (
        dict(simulation) if isinstance(simulation, Mapping) else {None: simulation}
    )
    for channel in problem.channels:
        if not channel.has_signal:  # a control region keeps its simulation
            responses.pop(channel.name, None)
    if set(responses) != set(channel_names) or not is_simulation(responses):
        expected = f" for each of the channels {channel_names}" if problem.channel_names else ""
        raise InputError(f"The sample must be a Response{expected}, not {simulation!r}.")
    for channel in filter(lambda channel: channel.has_signal, problem.channels):
        response = responses[channel.name]
        if not (
            response.measured_binning.matches(channel.binning)
            and response.truth_binning.matches(problem.truth_binning)
        ):
            raise InputError(f"{response} must have the bins of the unfolder's response.")
        if not (response.has_simulated_truth and response.simulation.has_matched_entries):
            raise InputError(f"{response} holds no simulated spectrum. Fill it, or give its truth.")
    simulations = tuple(
        responses[channel.name].simulation if channel.has_signal else channel.simulation
        for channel in problem.channels
    )
    return problem.without_systematics().replace_simulations(simulations)


def compute_truth_weights(shape: ShapeLike, problem: Problem) -> Array:
    """Return the weights on the simulated truth bins that give `shape`, up to a common factor."""
    binning, simulated_truth = problem.truth_binning, problem.simulated_truth
    if isinstance(shape, TruthWeights):
        return shape.values
    if is_simulation(shape):
        return safe_divide(replace_responses(problem, shape).simulated_truth, simulated_truth)
    # Histograms of hist and PyROOT are callable too.
    if callable(shape) and not (hasattr(shape, "axes") or hasattr(shape, "GetXaxis")):
        weights = np.broadcast_to(shape(*_compute_bin_centers(binning)), binning.size)
    else:
        spectrum = read_bins(cast(HistogramLike, shape), binning, "shape", "truth")[0]
        weights = safe_divide(spectrum, simulated_truth)
    if not (
        np.isfinite(weights).all() and weights @ (simulated_truth * problem.truth_bin_mask) > 0
    ):
        raise InputError("A shape must be finite in every truth bin, and positive in total.")
    return weights


def compute_rank_coordinates(problem: Problem) -> dict[str, Array]:
    """Return the rank of each flat truth bin along each axis, scaled to [-1, 1].

    Only bins with nonzero efficiency are ranked, and axes with one such bin are omitted.
    """
    coordinates: dict[str, Array] = {}
    binning = problem.truth_binning
    for axis_index, centers in enumerate(_compute_bin_centers(binning)):
        distinct_centers = np.unique(centers[problem.truth_bin_mask])
        if distinct_centers.size > 1:
            axis = binning.axes[axis_index]
            name = axis.name or axis.label or f"axis {axis_index}"
            unique_name = f"{name}'" if name in coordinates else name
            ranks = np.linspace(-1, 1, distinct_centers.size)
            coordinates[unique_name] = np.interp(centers, distinct_centers, ranks)
    return coordinates


def resolve_shapes(
    shapes: ShapesLike | None, problem: Problem, size: float
) -> dict[str, ShapeLike]:
    """Return `shapes` by label. The default is two slopes and a bump of `size` on each axis."""
    check_open_interval("size", size, 0, 1)
    if shapes is None:
        return _build_default_shapes(problem, size)
    if isinstance(shapes, Mapping) and not shapes:
        raise InputError("shapes is empty. Give at least one shape, or omit the option.")
    if isinstance(shapes, Mapping) and not _has_channel_keys(shapes, problem):
        return {str(label): shape for label, shape in shapes.items()}
    return {"given": cast(ShapeLike, shapes)}


def _has_channel_keys(shapes: Mapping[str, object], problem: Problem) -> bool:
    """Return True if the keys are the names of the channels. Control regions may be omitted."""
    signal_names = {channel.name for channel in problem.channels if channel.has_signal}
    return signal_names <= set(shapes) <= set(problem.channel_names)


def _build_default_shapes(problem: Problem, size: float) -> dict[str, ShapeLike]:
    coordinates = compute_rank_coordinates(problem)
    shapes: dict[str, ShapeLike] = {}
    for axis_name, z in coordinates.items():
        distortions = {"rising": z, "falling": -z, "bump": np.exp(-0.5 * (z / BUMP_WIDTH) ** 2)}
        suffix = f" in {axis_name}" if len(coordinates) > 1 else ""
        for label, distortion in distortions.items():
            shapes[label + suffix] = TruthWeights(1 + size * distortion)
    return shapes or {"simulated": TruthWeights(np.ones(problem.truth_binning.size))}


def _compute_bin_centers(binning: Binning) -> list[Array]:
    """Return the center of each flat bin on each axis. A flow bin is as wide as its neighbor."""
    centers = []
    for axis_index, axis in enumerate(binning.axes):
        finite_edges = axis.edges[np.isfinite(axis.edges)]
        flow_limits = np.pad(finite_edges, 1, "reflect", reflect_type="odd")[[0, -1]]
        centers.append(np.clip(binning.bounds(axis_index), *flow_limits).mean(0))
    return centers
