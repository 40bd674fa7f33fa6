"""Train the flow that ships with the package: ``python -m scripts.train_flow``.

All problems are simulated from `SEED`, and share no code or data with the tests. Each round draws
from the flow of the previous round, which brings larger problems within reach of importance
sampling, and trains on the examples of all rounds so far.
"""

import logging
import warnings
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from scipy.special import ndtr, stdtr

import hepunfold as hu
from hepunfold.neural.flow import PRETRAINED_FILE, FlowParameters
from hepunfold.neural.flow_training import Examples, concatenate_examples, draw_examples, train_flow
from hepunfold.sampling.transport import GaussianTransportMap
from hepunfold.typing import Array


class Round(NamedTuple):
    """The problems that a round adds, and its training."""

    problem_count: int
    max_bin_count: int
    step_count: int
    learning_rate: float


SEED = 20270109
ROUNDS = Round(200, 40, 2500, 0.006), Round(1000, 90, 30_000, 0.004)
DRAW_COUNT, EXAMPLES_PER_BIN, MAX_BINS_PER_PROBLEM = 4096, 4, 24

PRIOR_PROBABILITIES = {"gamma": 0.57, "wide": 0.15, "flat": 0.25, "smooth": 0.03}
GRID_PROBABILITY = 0.22  # of a 2D binning
LOW_COUNT_PROBABILITY = 0.25
BACKGROUND_PROBABILITY = 0.25
SYSTEMATICS_PROBABILITY = 0.2
SIMULATION_NOISE_PROBABILITY = 0.15
BOUNDS_PROBABILITY = 0.06

_logger = logging.getLogger("train_flow")


def draw_log_uniform(lower: float, upper: float, rng: np.random.Generator) -> float:
    """Return a number whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(lower), np.log(upper))))


def simulate_axis(
    bin_count: int, max_resolution: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the response matrix and the unnormalized truth spectrum of one axis."""
    positions = np.linspace(0, 1, bin_count)
    resolution = draw_log_uniform(0.55, max_resolution, rng) * np.exp(
        rng.normal(0, 0.4) * (positions - 0.5)
    )
    measured_bin_count = max(2, round(bin_count * rng.choice([0.6, 1, 1, 1, 1.5, 2, 3])))
    edges = np.linspace(0, bin_count, measured_bin_count + 1)
    centers = np.arange(bin_count) + 0.5 + rng.normal(0, 0.3) * resolution
    distances = (edges[:, None] - centers) / resolution
    cumulative = ndtr(distances) if rng.random() < 0.75 else stdtr(rng.uniform(2, 8), distances)
    efficiency = np.linspace(*rng.uniform(0.3, 0.95, 2), bin_count)

    peak = np.exp(-(((positions - rng.random()) / draw_log_uniform(0.03, 0.4, rng)) ** 2) / 2)
    falling = np.exp(-rng.uniform(0, 8) * positions)
    spectra = [
        falling,
        falling[::-1],
        (1 + 10 * positions) ** -rng.uniform(1, 4),
        peak + draw_log_uniform(1e-3, 0.3, rng),
        falling + rng.random() * peak,
    ]
    spectrum = spectra[rng.choice(len(spectra), p=[0.35, 0.1, 0.15, 0.2, 0.2])]
    return efficiency * np.diff(cumulative, axis=0), spectrum


def simulate_problem(max_bin_count: int, rng: np.random.Generator) -> tuple[hu.Unfolder, Array]:
    """Return a random problem and its data."""
    if rng.random() < GRID_PROBABILITY:
        bin_counts = rng.integers(3, int(np.sqrt(max_bin_count)) + 2, 2)
        axes = [simulate_axis(bin_count, 1.5, rng) for bin_count in bin_counts]
    else:
        axes = [simulate_axis(round(draw_log_uniform(7, max_bin_count, rng)), 3.5, rng)]
    matrices, spectra = zip(*axes, strict=True)
    measured_shape, truth_shape = zip(*(matrix.shape for matrix in matrices), strict=True)
    matrix, truth = reduce(np.kron, matrices), reduce(np.kron, spectra)
    mean_counts = (0.5, 50) if rng.random() < LOW_COUNT_PROBABILITY else (50, 1e5)
    truth = truth * draw_log_uniform(*mean_counts, rng) / truth.mean()
    simulated = truth * np.exp(rng.normal(0, 0.3) * np.linspace(-1, 1, truth.size))
    expected = matrix @ truth

    simulated_count = 0.0
    if rng.random() < SIMULATION_NOISE_PROBABILITY:
        simulated_count = max(draw_log_uniform(2, 30, rng) * truth.sum(), 1000 * truth.size)

    def build_response(probabilities: Array, is_noisy: bool = False) -> hu.Response:
        shape = measured_shape + truth_shape
        if not is_noisy:
            return hu.Response.from_matrix(
                probabilities.reshape(shape), truth=simulated.reshape(truth_shape)
            )
        totals = simulated * simulated_count / simulated.sum()
        return hu.Response(
            rng.poisson(probabilities * totals).reshape(shape),
            misses=rng.poisson((1 - probabilities.sum(0)) * totals).reshape(truth_shape),
        )

    prior = str(rng.choice(list(PRIOR_PROBABILITIES), p=list(PRIOR_PROBABILITIES.values())))
    background, bounds, systematics = None, None, []
    if rng.random() < BACKGROUND_PROBABILITY:
        slope = np.exp(-rng.uniform(0, 3) * np.linspace(0, 1, expected.size))
        background = draw_log_uniform(0.03, 3, rng) * expected.mean() * slope
        expected, background = expected + background, background.reshape(measured_shape)
    if rng.random() < SYSTEMATICS_PROBABILITY:
        systematics.append(hu.Systematic("luminosity", scale=draw_log_uniform(0.005, 0.05, rng)))
        for index in range(0 if simulated_count else rng.integers(1, 7)):
            phases = rng.uniform(0, 10) * np.linspace(0, 1, expected.size) + rng.uniform(0, 7)
            shift = draw_log_uniform(0.002, 0.04, rng) * np.sin(phases)
            varied = build_response(matrix * (1 + shift[:, None]))
            systematics.append(hu.Systematic(f"shape{index}", response=varied))
    if rng.random() < BOUNDS_PROBABILITY:
        limits = rng.choice([0, 0.5]) * truth, rng.uniform(1.5, 3) * truth + 3
        bounds = tuple(limit.reshape(truth_shape) for limit in limits)
    unfolder = hu.Unfolder(
        build_response(matrix, is_noisy=simulated_count > 0),
        "fbu",
        background=background,
        systematics=systematics,
        prior=prior,
        bounds=bounds,
    )
    return unfolder, rng.poisson(expected).reshape(measured_shape)


def build_transport_map(unfolder: hu.Unfolder, data: Array) -> GaussianTransportMap:
    """Return the largest component of the proposal for `data`."""
    return unfolder.estimator.build_transport_map(unfolder.read(data)).dominant_component


def generate_examples(
    parameters: FlowParameters, training_round: Round, rng: np.random.Generator
) -> Iterator[Examples]:
    """Yield the examples of each problem of a round that has active bins."""
    for problem_rng in rng.spawn(training_round.problem_count):
        try:
            problem = simulate_problem(training_round.max_bin_count, problem_rng)
            examples = draw_examples(
                parameters,
                build_transport_map(*problem),
                problem_rng,
                draw_count=DRAW_COUNT,
                examples_per_bin=EXAMPLES_PER_BIN,
                max_bin_count=MAX_BINS_PER_PROBLEM,
            )
        except (hu.InputError, hu.FitError) as error:  # such as data without events
            _logger.info("Skipped a problem: %s", error)
            continue
        if examples:
            yield examples


def pretrain_flow(scale: float = 1.0) -> FlowParameters:
    """Run all rounds, with their problem and step counts multiplied by `scale`."""
    rng = np.random.default_rng(SEED)
    parameters, examples = FlowParameters.initialize(rng), []
    for index, full_round in enumerate(ROUNDS):
        training_round = full_round._replace(problem_count=round(scale * full_round.problem_count))
        with warnings.catch_warnings(action="ignore"):  # about the statistics of random inputs
            examples += generate_examples(parameters, training_round, rng)
        examples = [concatenate_examples(examples)]
        _logger.info("Round %d: training on %d examples", index + 1, len(examples[0].latent))
        parameters = train_flow(
            parameters,
            examples[0],
            step_count=round(scale * training_round.step_count),
            learning_rate=training_round.learning_rate,
            seed=SEED + index,
        )
    return parameters


@click.command(help=__doc__)
@click.option("--output", "output_path", type=Path, default=str(PRETRAINED_FILE))
@click.option("--scale", default=1.0, help="Multiplies the numbers of problems and of steps.")
def main(output_path: Path, scale: float) -> None:
    """Train the flow and write its parameters."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    _logger.setLevel(logging.INFO)
    np.savez(output_path, **pretrain_flow(scale)._asdict())


if __name__ == "__main__":
    main()
