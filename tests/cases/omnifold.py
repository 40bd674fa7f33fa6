"""A problem for OmniFold with misses, fakes, backgrounds, weights and an observable."""

from functools import cache

import numpy as np
from scipy.special import ndtri
from scipy.stats import norm, qmc
from sklearn.naive_bayes import GaussianNB

import hepunfold as hu

EDGES = np.linspace(-1.5, 1.5, 6)
EVENT_COUNT = 2**14
FAKE_FRACTION = 0.1
QUADRATIC_CLASSIFIER = GaussianNB()  # optimal for normal densities, and faster than a network


def draw_events(
    rng,
    size,
    mean=0.0,
    resolution=0.4,
    observable_offset=0.0,
    negative_fraction=0.0,
    *,
    sobol=False,
):
    """Return events with the feature x and the observable y, which has a slope of 1 in x.

    A Sobol sequence suppresses the statistical noise, which each method smooths in its own way.
    """
    uniforms = (qmc.Sobol(6, rng=rng).random(size) if sobol else rng.random((size, 6))).T
    truth, measured_noise, observable_noise = ndtri(uniforms[[0, 1, 5]])
    truth += mean
    is_fake = uniforms[2] < FAKE_FRACTION
    is_detected = uniforms[3] < 0.7 + 0.2 * np.tanh(truth)
    measured = np.where(is_detected, truth + resolution * measured_noise, np.nan)
    return hu.EventSample(
        {"x": np.where(is_fake, measured_noise - 0.5, measured)},
        {"x": np.where(is_fake, np.nan, truth)},
        np.where(uniforms[4] < negative_fraction, -1, 1) * (0.5 + uniforms[4]),
        {"y": truth + observable_offset + 0.5 * observable_noise},
    )


def draw_data(rng, size, **options):
    measured = draw_events(rng, size, **options).measured["x"]
    return measured[~np.isnan(measured)]


def build_omnifold(simulation, **options):
    defaults = {"classifier": QUADRATIC_CLASSIFIER, "bootstraps": 4}
    return hu.OmniFold(
        simulation.measured,
        simulation.truth,
        simulation.weight,
        observables=simulation.observables,
        **defaults | options,
    )


_rng = np.random.default_rng(0)
SIMULATION = draw_events(_rng, EVENT_COUNT, sobol=True)
OTHER_SIMULATION = draw_events(
    _rng, 2 * EVENT_COUNT, resolution=0.7, observable_offset=0.3, negative_fraction=0.1, sobol=True
)
_top, _qcd = (
    norm(1, 0.5).ppf(np.linspace(0, 1, 1002)[1:-1]),
    norm(-1, 0.7).ppf(np.linspace(0, 1, 502)[1:-1]),
)
BACKGROUNDS = {
    "top": hu.EventSample(np.repeat(_top, 4), weight=0.25),
    "qcd": hu.EventSample(np.repeat(_qcd, 2), weight=0.5),
}
DATA = np.r_[draw_data(_rng, EVENT_COUNT, mean=0.15, sobol=True), _top, _qcd]


def vary_measured(offset):
    return hu.EventSample(SIMULATION.measured["x"] + offset)


def list_systematics():
    """Return a systematic of each kind."""
    measured, truth = SIMULATION.measured["x"], SIMULATION.truth["x"]
    weights, order = SIMULATION.weight, np.random.default_rng(1).permutation(len(truth))
    efficiency_factors = np.where(np.isnan(measured), 1, 1 - 0.1 * np.tanh(measured) ** 2)
    variations = {
        "same weights": hu.EventSample(weight=weights.copy()),
        "same values": vary_measured(0),
        "same sample": hu.EventSample(measured, truth, weights, SIMULATION.observables),
        "shuffled": hu.EventSample(
            measured[order], truth[order], weights[order], {"y": SIMULATION.observables["y"][order]}
        ),
        "tiny offset": vary_measured(1e-4),
        "offset": (vary_measured(0.1), vary_measured(-0.05)),
        "selection": hu.EventSample(np.where(weights < 1.4, measured, np.nan)),
        "efficiency": hu.EventSample(weight=weights * efficiency_factors),
        "fakes": hu.EventSample(weight=weights * np.where(np.isnan(truth), 1.5, 1)),
    }
    return [
        *(hu.Systematic(name, response=item) for name, item in variations.items()),
        hu.Systematic("generator", response=OTHER_SIMULATION, group="model"),
        hu.Systematic("luminosity", scale=0.02),
        hu.Systematic("top rate", scale={"top": (0.5, -0.2)}),
        hu.Systematic(
            "qcd shape", background={"qcd": hu.EventSample(BACKGROUNDS["qcd"].measured + 0.5)}
        ),
        hu.Systematic("data offset", data=hu.EventSample(DATA + 0.05)),
        hu.Systematic.from_envelope("scales", list(map(vary_measured, [0.1, -0.05, 0.02]))),
        hu.Systematic.from_replicas("pdf", list(map(vary_measured, [0.1, -0.05, 0.02]))),
    ]


@cache
def unfold_with_systematics():
    options = {"iterations": 3, "background": BACKGROUNDS, "systematics": list_systematics()}
    return build_omnifold(SIMULATION, **options).unfold(DATA)
