"""Banded problems of any size, with systematics that vary efficiency, scale and resolution."""

from dataclasses import dataclass, replace
from functools import cached_property

import hist
import numpy as np
from scipy import sparse
from scipy.special import ndtr

import hepunfold as hu

BAND_SIGMAS = 4.5  # cells that are farther from their truth bin are empty
DERIVATIVE_STEP = 1e-4
# The size of each kind of variation: relative, in truth bins, and relative.
VARIATION_SIZES = {"efficiency": 0.02, "scale": 0.01, "resolution": 0.02}
MAX_WAVE_COUNT = 10  # periods of a variation over the truth range


@dataclass(frozen=True)
class BandedProblem:
    """A falling spectrum on [0, truth_count], with Gaussian smearing.

    Parameters
    ----------
    systematic_count
        The number of varied responses. Each reweights the simulated events, with an amplitude that
        is a wave over the truth range. Their quadratic sum does not depend on their number.
    resolution
        In truth bins.
    event_count, simulation_factor
        The mean data events of a truth bin, and the size of the simulation relative to the data.
    fake_fraction
        The fakes relative to the matched entries.
    is_sparse
        Pass `scipy.sparse` arrays, or else dense ones.
    has_edges
        Give the response bin edges, which enables the shape correction.
    has_noise
        Draw each variation as an independent sample.
    """

    measured_count: int
    truth_count: int
    systematic_count: int = 0
    resolution: float = 0.45
    efficiency: float = 0.8
    event_count: float = 10_000
    simulation_factor: float = 10
    fake_fraction: float = 0.0
    is_sparse: bool = True
    has_edges: bool = False
    has_noise: bool = False
    seed: int = 0

    @cached_property
    def simulated_truth(self):
        """The expected truth spectrum of the simulation."""
        shape = np.exp(-3 * np.linspace(0, 1, self.truth_count))
        return self.simulation_factor * self.event_count * shape / shape.mean()

    @cached_property
    def truth(self):
        """The truth spectrum of the data, which differs from the simulation by up to 10%."""
        wave = np.sin(np.linspace(0, 7, self.truth_count))
        return self.simulated_truth / self.simulation_factor * (1 + 0.1 * wave)

    @cached_property
    def matrix(self):
        """The exact P[measured, truth], as a CSR array."""
        return sparse.csr_array((self._compute_probabilities(*self._band), self._band), self.shape)

    @cached_property
    def counts(self):
        """The simulated matched entries, as a CSR array."""
        counts = self.matrix.copy()
        means = counts.data * self.simulated_truth[counts.indices]
        counts.data = self._create_rng(0).poisson(means).astype(float)
        counts.eliminate_zeros()
        return counts

    @cached_property
    def truth_counts(self):
        """The simulated truth spectrum, including the misses."""
        miss_means = (1 - self.matrix.sum(0)) * self.simulated_truth
        return self.counts.sum(0) + self._create_rng(1).poisson(miss_means)

    @property
    def shape(self):
        return self.measured_count, self.truth_count

    @property
    def axes(self):
        """The measured and the truth axis."""
        return tuple(
            hist.axis.Regular(count, 0, self.truth_count, name=name)
            for count, name in zip(self.shape, ("measured", "truth"), strict=True)
        )

    def build_response(self):
        """Return the nominal `Response`."""
        options = {"truth": self.truth_counts}
        if self.fake_fraction:
            means = self.fake_fraction * (self.matrix @ self.simulated_truth)
            options["fakes"] = self._create_rng(2).poisson(means)
        if self.has_edges:
            options["measured_binning"], options["truth_binning"] = self.axes
        return hu.Response(self._convert_matrix(self.counts), **options)

    def build_variation(self, index):
        """Return the name of a variation, and its matched entries as a CSR array."""
        rng = self._create_rng(4, index)
        kind = list(VARIATION_SIZES)[index % len(VARIATION_SIZES)]
        phases = np.linspace(0, rng.uniform(0, MAX_WAVE_COUNT), self.truth_count) + rng.random()
        size = VARIATION_SIZES[kind] * np.sqrt(len(VARIATION_SIZES) / self.systematic_count)
        amplitudes = size * np.cos(2 * np.pi * phases)
        varied = self.counts.copy()
        varied.data *= 1 + amplitudes[varied.indices] * self._scores[kind]
        if self.has_noise:
            varied.data = rng.poisson(varied.data.clip(0)).astype(float)
            varied.eliminate_zeros()
        return f"{kind}_{index}", varied

    def generate_systematics(self, **options):
        """Yield the one-sided systematics, which inherit the nominal truth spectrum."""
        for index in range(self.systematic_count):
            name, varied = self.build_variation(index)
            yield hu.Systematic(name, response=self._convert_matrix(varied), **options)

    def draw_data(self, toy_index=0):
        """Return Poisson data for `truth`, with the nominal value of every systematic."""
        means = (1 + self.fake_fraction) * (self.matrix @ self.truth)
        return self._create_rng(3, toy_index).poisson(means)

    def build_unfolder(self, method, **options):
        systematics = self.generate_systematics()
        return hu.Unfolder(self.build_response(), method, systematics=systematics, **options)

    def _create_rng(self, *keys):
        return np.random.default_rng([self.seed, *keys])

    def _convert_matrix(self, matrix):
        return matrix if self.is_sparse else matrix.toarray()

    @cached_property
    def _band(self):
        """The rows and the columns of the cells that can be filled."""
        ratio, margin = self.measured_count / self.truth_count, BAND_SIGMAS * self.resolution
        first_rows = np.floor((np.arange(self.truth_count) - margin) * ratio).astype(np.int32)
        rows = first_rows[:, None] + np.arange(int((1 + 2 * margin) * ratio) + 2, dtype=np.int32)
        is_inside = (rows >= 0) & (rows < self.measured_count)
        return rows[is_inside], np.nonzero(is_inside)[0].astype(np.int32)

    def _compute_probabilities(self, rows, columns, shift=0.0, width_factor=1.0):
        """Return P for a flat spectrum inside each truth bin, whose smearing is shifted."""
        sigma, width = self.resolution * width_factor, self.truth_count / self.measured_count

        def integrate_cdf(distances):
            z = distances / sigma
            return sigma * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))

        low = rows * width - columns - shift
        upper, lower = (integrate_cdf(x) - integrate_cdf(x - 1) for x in (low + width, low))
        return self.efficiency * (upper - lower).clip(0)

    @cached_property
    def _scores(self):
        """For each kind of variation, the derivative of log P in the cells of `counts`."""
        cells, step = self.counts.tocoo().coords, DERIVATIVE_STEP
        nominal = self._compute_probabilities(*cells)
        return {
            "efficiency": 1.0,
            "scale": (self._compute_probabilities(*cells, shift=step) / nominal - 1) / step,
            "resolution": (self._compute_probabilities(*cells, 0, 1 + step) / nominal - 1) / step,
        }


def unfold_banded_problem(method, size, is_sparse=True, **options):
    """Return the values and errors for `size`, with every systematic fitted."""
    problem = BandedProblem(*size, is_sparse=is_sparse)
    systematics = problem.generate_systematics(constrain=True)
    unfolder = hu.Unfolder(problem.build_response(), method, systematics=systematics, **options)
    result = unfolder.unfold(problem.draw_data())
    return result.values, result.errors


def build_channel_inputs(problem, channel_count):
    """Return the responses, the systematics and the data of channels that resemble `problem`.

    The channels share the truth spectrum, the efficiency of `problem` and the systematics' names.
    """
    channels = {
        f"channel_{index}": replace(
            problem, efficiency=problem.efficiency / channel_count, seed=problem.seed + index
        )
        for index in range(channel_count)
    }
    return (
        {name: channel.build_response() for name, channel in channels.items()},
        {name: list(channel.generate_systematics()) for name, channel in channels.items()},
        {name: channel.draw_data() for name, channel in channels.items()},
    )
