"""Simulated events, and the histograms and the response that an analysis fills from them."""

from dataclasses import dataclass

import hist
import numpy as np

import hepunfold as hu


def fill_histogram(axes, columns, weights):
    return hist.Hist(*axes, storage=hist.storage.Weight()).fill(*columns, weight=weights)


@dataclass
class Sample:
    """Events whose `measured` and `truth` values are arrays of shape (axis, event)."""

    measured_axes: list
    truth_axes: list
    measured: np.ndarray
    truth: np.ndarray
    weights: np.ndarray
    is_measured: np.ndarray
    has_truth: np.ndarray

    def fill_histograms(self):
        """Return the histograms by the name of their argument of `Response`."""

        def fill_selected(axes, columns, is_selected):
            return fill_histogram(axes, columns[:, is_selected], self.weights[is_selected])

        return {
            "migration": fill_selected(
                self.measured_axes + self.truth_axes,
                np.concatenate([self.measured, self.truth]),
                self.is_measured & self.has_truth,
            ),
            "measured": fill_selected(self.measured_axes, self.measured, self.is_measured),
            "fakes": fill_selected(self.measured_axes, self.measured, ~self.has_truth),
            "truth": fill_selected(self.truth_axes, self.truth, self.has_truth),
            "misses": fill_selected(self.truth_axes, self.truth, ~self.is_measured),
        }

    def fill_response(self, flow=False, binnings=None):
        measured = np.where(self.is_measured, self.measured, np.nan)
        truth = np.where(self.has_truth, self.truth, np.nan)
        response = hu.Response.empty(*binnings or (self.measured_axes, self.truth_axes), flow=flow)
        return response.fill(tuple(measured), tuple(truth), self.weights)


def generate_sample(
    dimensions=(1, 1),
    event_count=4000,
    weight_mean_std=(1, 0),
    efficiency=0.7,
    bin_counts=(4, 3),
    seed=0,
):
    """Generate a smeared exponential spectrum with normal weights, fakes and flow entries.

    `dimensions` and `bin_counts` are (measured, truth). The axes are named x0, x1, ... and
    t0, t1, ..., and each further axis has one bin fewer, down to two.
    """
    rng = np.random.default_rng(seed)
    truth = rng.exponential(0.5, (max(dimensions), event_count)) - 0.03
    measured = truth + rng.normal(0.02, 0.1, truth.shape)
    has_truth = rng.random(event_count) < 1 - 0.1 * efficiency
    is_measured = ~has_truth | (rng.random(event_count) < efficiency)
    return Sample(
        measured_axes=_create_axes("x", dimensions[0], bin_counts[0]),
        truth_axes=_create_axes("t", dimensions[1], bin_counts[1]),
        measured=measured[: dimensions[0]],
        truth=truth[: dimensions[1]],
        weights=rng.normal(*weight_mean_std, event_count),
        is_measured=is_measured,
        has_truth=has_truth,
    )


def _create_axes(name_prefix, axis_count, bin_count):
    return [
        hist.axis.Regular(max(bin_count - index, 2), 0, 1, name=f"{name_prefix}{index}")
        for index in range(axis_count)
    ]
