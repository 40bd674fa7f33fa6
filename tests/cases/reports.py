"""Simulated measurements for the tests of studies, figures and outputs."""

import hist
import numpy as np

import hepunfold as hu

PT_AXIS = hist.axis.Variable(
    [0, 10, 20, 30, 40, 55, 70, 90, 120], name="pt", label="Jet p_{T} [GeV]"
)
FINE_PT_AXIS = hist.axis.Regular(24, 0, 120, name="pt", label="Jet p_{T} [GeV]")
ETA_AXIS = hist.axis.Regular(3, 0, 2.4, name="eta", label="|#eta|")
MISS_FRACTION = 0.15
FAKE_FRACTION = 0.1
NEGATIVE_WEIGHT_FRACTION = 0.1


def generate_events(rng, count, *, slope=40.0, resolution=5.0, scale=1.0):
    """Return the measured and true pT. A miss has no measured value, and a fake no true one."""
    truth = rng.exponential(slope, rng.poisson(count))
    measured = scale * truth + rng.normal(0, resolution, truth.size)
    uniform = rng.random(truth.size)
    is_miss, is_fake = uniform < MISS_FRACTION, uniform > 1 - FAKE_FRACTION
    return np.where(is_miss, np.nan, measured), np.where(is_fake, np.nan, truth)


def simulate_response(
    seed, count=100_000, *, measured=PT_AXIS, weighted=False, flow=False, **detector_options
):
    rng = np.random.default_rng(seed)
    measured_pt, true_pt = generate_events(rng, count, **detector_options)
    weights = None
    if weighted:
        weights = rng.uniform(0.5, 1.5, true_pt.size)
        weights[rng.random(true_pt.size) < NEGATIVE_WEIGHT_FRACTION] *= -1
    return hu.Response.empty(measured, PT_AXIS, flow=flow).fill(measured_pt, true_pt, weights)


def simulate_data(seed, count=20_000, **options):
    return simulate_response(seed, count, **options).measured


def build_systematics(count=3, **options):
    """Return an energy scale, a one-sided resolution, and ``count - 2`` normalizations."""
    up, down = (simulate_response(1, scale=scale, **options) for scale in (1.02, 0.985))
    lower_resolution = simulate_response(1, resolution=5.5, **options)
    return [
        hu.Systematic("energy scale", response=(up, down), group="Jets"),
        hu.Systematic("resolution", response=lower_resolution, group="Jets"),
        *(hu.Systematic(f"norm {index}", scale=0.02 / (index + 1)) for index in range(count - 2)),
    ]


def simulate_2d_response(seed, count=200_000, *, binning=None, **detector_options):
    rng = np.random.default_rng(seed)
    measured_pt, true_pt = generate_events(rng, count, **detector_options)
    true_eta = rng.uniform(0, 2.4, true_pt.size)
    measured_eta = true_eta + rng.normal(0, 0.1, true_eta.size)
    binning = binning or [ETA_AXIS, PT_AXIS]
    response = hu.Response.empty(binning, binning)
    return response.fill((measured_eta, measured_pt), (true_eta, true_pt))


def build_irregular_binning():
    edges = [[0, 20, 40, 70, 120], [0, 10, 20, 30, 55, 120, np.inf], [0, 30, 70]]
    sliced = hu.Binning.sliced(ETA_AXIS, edges, name="pt", label=PT_AXIS.label)
    return sliced.masked({"eta": (0.8, 1.6), "pt": (20, 30)})


def zero_bin_efficiency(response, bin_index=7):
    """Return `response` with all entries of one truth bin converted to misses."""
    simulation = response.simulation
    is_retained = np.arange(simulation.truth.size) != bin_index
    counts, variances = simulation.counts * is_retained, simulation.count_variances * is_retained
    modified = type(simulation).from_components(
        counts,
        variances,
        misses=simulation.truth - counts.sum(0),
        miss_variances=simulation.truth_variances - variances.sum(0),
        fakes=simulation.fakes,
        fake_variances=simulation.fake_variances,
    )
    return hu.Response.from_simulation(response.measured_binning, response.truth_binning, modified)
