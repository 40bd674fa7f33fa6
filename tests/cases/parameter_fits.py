"""Toy measurements of a parameter, with a truth that differs from the simulation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

import hepunfold as hu
from tests.cases.shape import build_flow_histogram, subdivide_edges

EDGES = np.linspace(-3, 3, 11)
GRID = np.linspace(-9, 9, 1801)
EFFICIENCY, RESOLUTION = 0.7, 0.35
SCALE_UNCERTAINTY, LUMINOSITY_UNCERTAINTY = 0.004, 0.02


@dataclass
class PeakToys:
    """A Gaussian peak on a background. Each toy has its own simulation and true systematics.

    The simulation has the mean 0 and the width 1.2.
    """

    mean: float = 0.2
    width: float = 1.0
    event_count: float = 50_000
    simulation_factor: float = 5
    background_fraction: float = 0.2
    background_rate: float = 1.3
    measured_factor: int = 2
    has_systematics: bool = True
    constrain: bool | None = None

    @property
    def true_values(self):
        return {"mean": self.mean, "width": self.width, "count": self.event_count}

    @cached_property
    def measured_edges(self):
        return subdivide_edges(EDGES, self.measured_factor)

    @cached_property
    def background(self):
        shape = np.diff(-np.exp(-self.measured_edges / 4))
        return self.background_fraction * self.event_count * shape / shape.sum()

    @staticmethod
    def compute_truth(mean, width, count):
        return count * np.diff(ndtr((EDGES - mean) / width))

    def compute_migration(self, mean, width, count, shift=0.0):
        """Return the expected matched entries, with flow bins on both axes."""
        centers = (GRID[1:] + GRID[:-1]) / 2
        residuals = np.r_[-np.inf, self.measured_edges, np.inf][:, None] - centers - shift
        kernel = EFFICIENCY * np.diff(ndtr(residuals / RESOLUTION), axis=0)
        membership = np.digitize(centers, EDGES)[:, None] == np.arange(EDGES.size + 1)
        return kernel * (count * np.diff(ndtr((GRID - mean) / width))) @ membership

    @cached_property
    def _simulated_means(self):
        count = self.simulation_factor * self.event_count
        return [self.compute_migration(0, 1.2, count, shift) for shift in (0, SCALE_UNCERTAINTY)]

    def draw_unfolder(self, rng, method="profile", **options):
        nominal_means, varied_means = self._simulated_means
        migration = rng.poisson(nominal_means).astype(float)
        truth = migration.sum(0) + rng.poisson(nominal_means.sum(0) * (1 / EFFICIENCY - 1))

        def build_response(counts):
            histogram = build_flow_histogram(counts, self.measured_edges, EDGES)
            return hu.Response(histogram, truth=build_flow_histogram(truth, EDGES))

        ratios = np.divide(varied_means, nominal_means, where=migration > 0, out=0 * migration)
        systematics = [
            hu.Systematic(
                "scale", response=build_response(migration * ratios), constrain=self.constrain
            ),
            hu.Systematic("luminosity", scale=LUMINOSITY_UNCERTAINTY),
        ]
        if self.background_fraction:
            options |= {"background": {"continuum": self.background}, "free_rates": ["continuum"]}
        return hu.Unfolder(
            build_response(migration),
            method,
            systematics=systematics if self.has_systematics else (),
            **options,
        )

    def draw_data(self, rng):
        shift, luminosity = self.has_systematics * rng.normal(size=2)
        count = self.event_count * (1 + LUMINOSITY_UNCERTAINTY) ** luminosity
        signal = self.compute_migration(self.mean, self.width, count, shift * SCALE_UNCERTAINTY)
        return rng.poisson(signal.sum(1)[1:-1] + self.background_rate * self.background)

    def measure_pulls(self, toy_count, seed=0, **options):
        """Return the pulls as [toy, parameter], and the p-value of each toy."""
        rng, pulls, p_values = np.random.default_rng(seed), [], []
        start = {"mean": 0, "width": 1.2, "count": self.event_count / 2}
        for _ in range(toy_count):
            unfolder = self.draw_unfolder(rng, **options)
            fit = hu.fit_parameters(self.compute_truth, start, unfolder, self.draw_data(rng))
            pulls.append(
                [
                    (fit.values[key] - value) / fit.errors[key]
                    for key, value in self.true_values.items()
                ]
            )
            p_values.append(fit.chi2.p_value)
        return np.array(pulls), np.array(p_values)


# The toys, their number and their seed.
PULL_CASES = {
    "a fitted scale": (PeakToys(), 500, 0),
    "a propagated scale": (PeakToys(constrain=False), 500, 1),
}
