"""Pairs of measurements with shared systematics, and toys of their ratio."""

import numpy as np

import hepunfold as hu

LUMINOSITY_ERROR, BACKGROUND_ERROR, SHIFT_PER_SIGMA = 0.04, 0.15, 0.02


def build_probabilities(truth_count, measured_count, width, shift=0.0):
    """Return P[measured, truth] for a Gaussian resolution, in truth bins, and 80% efficiency."""
    centers = (np.arange(measured_count) + 0.5) * truth_count / measured_count
    offsets = centers[:, None] - (np.arange(truth_count) + 0.5 + shift)
    density = np.exp(-0.5 * (offsets / width) ** 2) / (width * np.sqrt(2 * np.pi))
    return 0.8 * density * truth_count / measured_count


class Measurement:
    """A falling spectrum, with a luminosity, an energy scale and a background rate."""

    def __init__(self, event_count, width, slope, bin_count=5, subdivision=3):
        self.shape = bin_count, subdivision * bin_count
        self.width = width
        self.simulated_truth = np.exp(-slope * np.arange(bin_count) / bin_count)
        self.simulated_truth *= event_count / self.simulated_truth.sum()
        self.truth = self.simulated_truth * np.linspace(0.97, 1.03, bin_count)
        self.background = np.full(self.shape[1], 0.1 * event_count / self.shape[1] + 0.5)

    def get_matrix(self, energy_scale=0.0):
        return build_probabilities(*self.shape, self.width, SHIFT_PER_SIGMA * energy_scale)

    def build_unfolder(self, method, **options):
        systematics = [
            hu.Systematic("lumi", scale=LUMINOSITY_ERROR),
            hu.Systematic("jes", response=(self.get_matrix(1), self.get_matrix(-1))),
            hu.Systematic("top rate", scale={"top": BACKGROUND_ERROR}),
        ]
        response = hu.Response.from_matrix(self.get_matrix(), truth=self.simulated_truth)
        background = {"top": self.background}
        return hu.Unfolder(
            response, method, background=background, systematics=systematics, **options
        )

    def compute_expected(self, luminosity=0.0, energy_scale=0.0, background_rate=0.0):
        signal = (1 + LUMINOSITY_ERROR) ** luminosity * self.get_matrix(energy_scale) @ self.truth
        return signal + (1 + BACKGROUND_ERROR) ** background_rate * self.background


def compute_ratio_pulls(method, toy_count, event_counts=(200_000, 20_000), seed=0, **options):
    """Return the pulls of a ratio, [toy, bin], and whether its intervals cover the truth.

    The first measurement has more events, so its fit constrains the systematics more.
    """
    rng = np.random.default_rng(seed)
    measurements = Measurement(event_counts[0], 0.45, 2), Measurement(event_counts[1], 0.5, 1.5)
    unfolders = [item.build_unfolder(method, **options) for item in measurements]
    true_ratio = measurements[0].truth / measurements[1].truth
    pulls, is_covered = [], []
    for theta in rng.normal(size=(toy_count, 3)):
        numerator, denominator = (
            unfolder.unfold(rng.poisson(item.compute_expected(*theta)))
            for unfolder, item in zip(unfolders, measurements, strict=True)
        )
        ratio = numerator / denominator
        lower, upper = ratio.interval()
        pulls.append((ratio.values - true_ratio) / ratio.errors)
        is_covered.append((lower < true_ratio) & (true_ratio < upper))
    return np.array(pulls), np.array(is_covered)
