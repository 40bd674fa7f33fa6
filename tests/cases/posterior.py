"""Unfolding problems whose posteriors are known from independent samplers."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.special import ndtr

import hepunfold as hu

DATA_DIRECTORY = Path(__file__).parents[1] / "data" / "posteriors"
STORED_CASES = [
    "two_bin",
    "degenerate",
    "gauss10",
    "falling20",
    "ill40",
    "grid100",
    "systematics12",
]
GENERATED_CASES = ["sharp40_nuisances100", "ill40_nuisances100", "underdetermined", "background12"]
# Most bins of these are close to their bound. The last two have 1,024 measured bins and 1e7 events.
LARGE_CASES = ["narrow100", "narrow200", "narrow400", "line192", "grid192"]


@dataclass
class PosteriorCase:
    """A problem. `reference` has the arrays of its file, if it is one of `STORED_CASES`."""

    matrix: np.ndarray
    simulated: np.ndarray
    measured: np.ndarray
    background: np.ndarray | None = None
    relative_shifts: np.ndarray | tuple = ()
    reference: dict = field(default_factory=dict)

    def build_unfolder(self, method, **options):
        systematics = [
            hu.Systematic(f"s{index}", response=build_varied_response(self.matrix, shift))
            for index, shift in enumerate(self.relative_shifts)
        ]
        response = hu.Response.from_matrix(self.matrix, truth=self.simulated)
        return hu.Unfolder(
            response, method, background=self.background, systematics=systematics, **options
        )

    def build_transport_map(self, prior):
        """Return the proposal that "fbu" uses for `measured`."""
        unfolder = self.build_unfolder("fbu", prior=prior)
        return unfolder.estimator.build_transport_map(unfolder.read(self.measured))

    def compute_gamma_prior(self):
        """Return the shapes and the scales of the default prior, which adapts to `measured`."""
        prior = self.build_transport_map("gamma").posterior.prior
        return prior.shapes, -1 / prior.linear_coefficients

    def compute_wide_prior_means(self):
        """Return the largest of IBU's estimate, the scaled simulation and one event."""
        signal = np.maximum(self.measured - (0 if self.background is None else self.background), 0)
        ibu_estimate = self.simulated
        for _ in range(4):
            ibu_estimate = ibu_estimate * (signal / (self.matrix @ ibu_estimate) @ self.matrix)
            ibu_estimate /= self.matrix.sum(0)
        scaled_simulation = self.simulated * signal.sum() / (self.matrix @ self.simulated).sum()
        return np.maximum(np.maximum(ibu_estimate, scaled_simulation), 1)


def build_response_matrix(truth_bin_count, resolution, measured_bin_count=None, efficiency=0.8):
    """Return the matrix of a Gaussian `resolution`, given in widths of a truth bin."""
    edges = np.linspace(0, truth_bin_count, (measured_bin_count or truth_bin_count) + 1)
    bin_centers = np.arange(truth_bin_count) + 0.5
    return efficiency * np.diff(ndtr((edges[:, None] - bin_centers) / resolution), axis=0)


def build_varied_response(matrix, relative_shift):
    """Return the response whose measured bins are scaled by ``1 + relative_shift``."""
    return hu.Response.from_matrix(matrix * (1 + relative_shift)[:, None])


def build_narrow_case(bin_count, resolution=1.5, peak_count=2e4, seed=7):
    """Return a square problem with a falling spectrum, in bins narrower than `resolution`."""
    matrix = build_response_matrix(bin_count, resolution)
    truth = peak_count * np.exp(-5 * np.arange(bin_count) / bin_count)
    return PosteriorCase(matrix, truth, np.random.default_rng(seed).poisson(matrix @ truth))


def build_grid_case(truth_shape, measured_shape, resolution, event_count=1e7, seed=7):
    """Return a problem over flattened axes, with a spectrum that falls along each of them."""
    matrix, truth = np.full((1, 1), 0.8), np.ones(1)
    for truth_count, measured_count in zip(truth_shape, measured_shape, strict=True):
        matrix = np.kron(matrix, build_response_matrix(truth_count, resolution, measured_count, 1))
        truth = np.kron(truth, np.exp(-5 * np.arange(truth_count) / truth_count))
    truth *= event_count / truth.sum()
    return PosteriorCase(matrix, truth, np.random.default_rng(seed).poisson(matrix @ truth))


def load_case(name):
    """Return one of `STORED_CASES`, `GENERATED_CASES` or `LARGE_CASES`."""
    rng = np.random.default_rng(7)
    if name.startswith("narrow"):
        return build_narrow_case(int(name.removeprefix("narrow")))
    if name == "line192":
        return build_grid_case([192], [1024], resolution=1.5)
    if name == "grid192":
        return build_grid_case([16, 12], [32, 32], resolution=1.0)
    if name == "underdetermined":
        matrix, truth = build_response_matrix(16, 1.5, 6), 3000 * np.exp(-np.arange(16) / 5)
        return PosteriorCase(matrix, truth, rng.poisson(matrix @ truth))
    if name == "background12":  # the last bins are far below the noise of the background
        matrix, truth = build_response_matrix(12, 0.6), 600 * np.exp(-np.arange(12) / 2.2)
        background = np.full(12, 200.5)
        return PosteriorCase(matrix, truth, rng.poisson(matrix @ truth + background), background)
    if name.endswith("nuisances100"):
        matrix, truth = build_response_matrix(40, 0.6), 2e4 * np.exp(-np.arange(40) / 8)
        if name.startswith("ill40"):
            matrix, truth = 0.8 * load_case("ill40").matrix, load_case("ill40").simulated
        phases = rng.uniform(0, 8, (100, 1)) * np.linspace(-1, 1, 40) + rng.uniform(0, 6, (100, 1))
        shifts = 0.015 * np.sin(phases) + rng.normal(0, 0.004, (100, 40))
        return PosteriorCase(matrix, truth, rng.poisson(matrix @ truth), relative_shifts=shifts)
    reference = dict(np.load(DATA_DIRECTORY / f"{name}.npz"))
    return PosteriorCase(
        reference["response"],
        reference.get("simulated", reference["truth"]),
        reference["measured"],
        reference.get("background"),
        reference.get("relative_shifts", ()),
        reference,
    )


def load_reference_moments(name, prior):
    """Return the posterior mean and standard deviation from long MCMC runs."""
    if name in LARGE_CASES:
        return tuple(np.load(DATA_DIRECTORY / "slice.npz")[f"{name}_{prior}"][:2])
    moments_by_key = np.load(DATA_DIRECTORY / "nuts.npz")
    if (key := f"{name}_{prior}") in moments_by_key:
        return tuple(moments_by_key[key])
    # Every prior is constant along the degenerate direction.
    prefix = "" if prior == "flat" or name == "degenerate" else f"{prior}_"
    reference = load_case(name).reference
    return reference[f"{prefix}mean"], reference[f"{prefix}std"]


def assert_moments_close(result, expected_mean, expected_std, mean_sigmas=0.1, std_rtol=0.07):
    """Compare the values and the errors of a result, and check that no sample is negative."""
    assert np.abs((result.values - expected_mean) / expected_std).max() < mean_sigmas
    assert np.abs(result.errors / expected_std - 1).max() < std_rtol
    assert result.samples.min() >= 0


def compare_smooth_prior_with_ibu(toy_count):
    """Return the smooth prior's mean squared error over IBU's, and its coverage, in nine cases.

    The cases are three spectra, each distorted by a slope, a sine and a Gaussian peak.
    """
    error_ratios, coverages, rng = [], [], np.random.default_rng(0)
    for name in ("gauss10", "falling20", "ill40"):
        case = load_case(name)
        case.simulated = case.reference["truth"]
        x = np.linspace(-1, 1, case.simulated.size)
        for distortion in (0.3 * x, 0.2 * np.sin(4 * x), 0.4 * np.exp(-((x - 0.2) ** 2) / 0.045)):
            truth = case.simulated * (1 + distortion)
            toys = rng.poisson(case.matrix @ truth, (toy_count, len(case.matrix)))
            smooth = case.build_unfolder("fbu", prior="smooth", samples=1000).unfold_many(toys)
            ibu = case.build_unfolder("ibu").unfold_many(toys)
            smooth_error = ((smooth.values - truth) ** 2 / truth).mean()
            error_ratios.append(smooth_error / ((ibu.values - truth) ** 2 / truth).mean())
            coverages.append((np.abs(smooth.values - truth) < smooth.errors).mean())
    return np.array(error_ratios), np.array(coverages)
