"""Reweighting beside hep_ml's GBReweighter, and OmniFold beside the omnifold package.

Each job runs once in a new process, so its time includes compilation. Imports are not timed.
"""

import contextlib
import io
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context

import numpy as np

import hepunfold as hu
from benchmarks.harness import Benchmark, Timing
from tests.cases.ratios import REWEIGHTING_PROBLEMS, GaussianUnfoldingProblem


def fit_reweighter(original, target):
    return hu.ratios.Reweighter().fit(original, target).predict_weights


def fit_gb_reweighter(original, target):
    """Fit on whitened features, with the settings that are most accurate on these problems."""
    from hep_ml.reweight import GBReweighter

    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(original.T))
    whitening = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T
    model = GBReweighter(120, 0.1, 4, 300, gb_args={"subsample": 0.4, "random_state": 0})
    model.fit(original @ whitening, target @ whitening)
    return lambda events: model.predict_weights(events @ whitening)


def run_omnifold(measured, truth, data):
    return hu.OmniFold(measured, truth).unfold(data).weights


def run_omnifold_package(measured, truth, data):
    """Use its default network and learning rate, batches of 512, and early stopping at 3 epochs."""
    import keras
    import omnifold

    keras.utils.set_random_seed(0)
    keras.saving.register_keras_serializable()(omnifold.net.weighted_binary_crossentropy)
    networks = [omnifold.MLP(truth.shape[1]) for _ in range(2)]
    samples = omnifold.DataLoader(data), omnifold.DataLoader(measured, gen=truth)
    with tempfile.TemporaryDirectory() as directory:
        unfolder = omnifold.MultiFold(
            "reference", *networks, *samples, directory, directory, batch_size=512, early_stop=3
        )
        unfolder.Unfold()
    return unfolder.weights_push


def time_reweighting(fit_function, event_count):
    problem, rng = REWEIGHTING_PROBLEMS["reshaped"], np.random.default_rng(0)
    samples = problem.draw_original(rng, event_count), problem.draw_target(rng, event_count)
    start = time.perf_counter()
    predict_weights = fit_function(*samples)
    seconds = time.perf_counter() - start
    return Timing(seconds, note=f"RMS {problem.measure_rms_error(predict_weights, rng):.3f}")


def time_unfolding(unfold_function, event_count):
    problem, rng = GaussianUnfoldingProblem(5), np.random.default_rng(0)
    measured, truth = problem.draw_simulation(rng, event_count)
    data = problem.draw_data(rng, event_count)
    start = time.perf_counter()
    weights = unfold_function(measured, truth, data)
    seconds = time.perf_counter() - start
    return Timing(seconds, note=f"RMS {problem.measure_rms_error(truth, weights):.3f}")


def import_and_call(module_name, function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        import_module(module_name)
        return function(*arguments)


def call_in_new_process(module_name, function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(import_and_call, module_name, function, *arguments).result()


def list_benchmarks():
    call_hepunfold = partial(call_in_new_process, "hepunfold.neural.classifier")
    call_hep_ml = partial(call_in_new_process, "hep_ml.reweight")
    for event_count in (2_000, 50_000):
        yield Benchmark(
            f"`Reweighter`, 5 features, {event_count:,} events",
            partial(call_hepunfold, time_reweighting, fit_reweighter, event_count),
            "hep_ml's GBReweighter, tuned",
            partial(call_hep_ml, time_reweighting, fit_gb_reweighter, event_count),
            target=2,
        )
    yield Benchmark(
        "`OmniFold` with bootstraps, 5 features, 100,000 events",
        partial(call_hepunfold, time_unfolding, run_omnifold, 100_000),
        "omnifold, without bootstraps",
        partial(call_in_new_process, "omnifold", time_unfolding, run_omnifold_package, 100_000),
        target=4,
    )
