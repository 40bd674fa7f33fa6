"""Filling a response, beside RooUnfold and beside a histogram of boost-histogram."""

import io
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import awkward as ak
import boost_histogram as bh
import numpy as np
import uproot

import hepunfold as hu
from benchmarks.harness import Benchmark, time_calls, time_cold_start, time_in_fork
from benchmarks.roounfold_reference import REFERENCE_NAME, import_roounfold
from hepunfold import roounfold

AXIS = bh.axis.Regular(40, 0, 1)
BRANCH_NAMES = "reco", "gen", "weight"
# hepunfold fills with boost-histogram, and may add half of its time for misses, fakes and checks.
BOOST_TARGET = 1 / 1.5
FILE_COUNT = 5
BASKETS_PER_FILE = 10
EVENTS_PER_BASKET = 200_000
REPLICA_COUNT = 200
REPLICA_BLOCK_SIZE = 1000  # events; the reference's array then fits in the CPU cache


def generate_events(count, seed=0, miss_fraction=0.2):
    """Return the measured values, true values and weights."""
    rng = np.random.default_rng(seed)
    truth = rng.random(count)
    measured = truth + rng.normal(0, 0.05, count)
    measured[rng.random(count) < miss_fraction] = np.nan
    return measured, truth, rng.normal(1, 0.3, count)


def fill_response(measured, truth, weights):
    return hu.Response.empty(AXIS, AXIS).fill(measured, truth, weights)


def fill_histogram(measured, truth, weights):
    histogram = bh.Histogram(AXIS, AXIS, storage=bh.storage.Weight())
    return histogram.fill(measured, truth, weight=weights)


def fill_replicas(values, weights):
    spectrum = hu.Spectrum(AXIS, replicas=REPLICA_COUNT)
    return spectrum.fill(values, weights, event=np.arange(len(values)))


def draw_replica_weights(event_count):
    rng = np.random.default_rng(0)
    for _ in range(event_count // REPLICA_BLOCK_SIZE):
        rng.poisson(1, (REPLICA_BLOCK_SIZE, REPLICA_COUNT))


def fill_event_by_event(package, columns):
    response = package.RooUnfoldResponse(AXIS.size, 0.0, 1.0)
    for measured, truth, weight in zip(*columns, strict=True):
        response.Fill(measured, truth, weight)
    return response.Vtruth()


def time_roounfold_fill(columns):
    fill_events = partial(fill_event_by_event, import_roounfold())
    return time_in_fork(partial(fill_events, columns), partial(fill_events, [[0.5]] * 3))


def write_trees(directory):
    paths = [str(Path(directory) / f"{index}.root") for index in range(FILE_COUNT)]
    for file_index, path in enumerate(paths):
        with uproot.recreate(path, compression=uproot.ZLIB(1)) as file:
            tree = file.mktree("Events", dict.fromkeys(BRANCH_NAMES, np.float32))
            for basket_index in range(BASKETS_PER_FILE):
                columns = generate_events(EVENTS_PER_BASKET, seed=(file_index, basket_index))
                tree.extend(dict(zip(BRANCH_NAMES, columns, strict=True)))
    return paths


def fill_response_from_trees(paths):
    hu.Response.empty(AXIS, AXIS).fill_from(paths, "reco", "gen", weight="weight")


def fill_histogram_from_trees(paths):
    chunks = uproot.iterate(dict.fromkeys(paths, "Events"), library="np", step_size=500_000)
    return sum(fill_histogram(*(chunk[name] for name in BRANCH_NAMES)) for chunk in chunks)


def run_coffea_processor(paths, uses_hepunfold):
    from coffea import processor
    from coffea.nanoevents import BaseSchema

    fill_chunk = fill_response if uses_hepunfold else fill_histogram

    class FillProcessor(processor.ProcessorABC):
        def process(self, events):
            return {"counts": fill_chunk(*(ak.to_numpy(events[name]) for name in BRANCH_NAMES))}

    runner = processor.Runner(processor.IterativeExecutor(status=False), schema=BaseSchema)
    with redirect_stdout(io.StringIO()):  # coffea prints its progress despite status=False
        runner({"sample": {"files": dict.fromkeys(paths, "Events")}}, FillProcessor())


def list_benchmarks():
    columns = generate_events(1_000_000, miss_fraction=0)
    column_lists = [column.tolist() for column in columns]
    time_reference = partial(time_roounfold_fill, column_lists)
    yield Benchmark(
        "`Response.fill`, a million events",
        lambda: time_calls(lambda: fill_response(*columns).simulation),
        f"{REFERENCE_NAME}'s `Fill` in PyROOT",
        time_reference,
        target=10,
    )
    yield Benchmark(
        "`Fill` of `hepunfold.roounfold`, a million calls",
        lambda: time_calls(partial(fill_event_by_event, roounfold, column_lists), 3),
        f"{REFERENCE_NAME}'s `Fill` in PyROOT",
        time_reference,
        target=1,
    )
    _, truth, weights = columns
    yield Benchmark(
        f"`Spectrum.fill` with {REPLICA_COUNT} replicas, a million events",
        partial(time_calls, partial(fill_replicas, truth, weights)),
        "NumPy's Poisson numbers alone",
        partial(time_calls, partial(draw_replica_weights, truth.size)),
        target=1 / 3,
    )
    time_process = partial(time_cold_start, repeat_count=3)
    with tempfile.TemporaryDirectory() as directory:
        paths = write_trees(directory)
        yield Benchmark(
            "`fill_from`, 10 million events, cold start",
            partial(time_process, fill_response_from_trees, paths),
            "uproot and boost-histogram",
            partial(time_process, fill_histogram_from_trees, paths),
            BOOST_TARGET,
        )
        yield Benchmark(
            "a coffea processor, 10 million events, cold start",
            partial(time_process, run_coffea_processor, paths, True),
            "coffea and boost-histogram",
            partial(time_process, run_coffea_processor, paths, False),
            BOOST_TARGET,
        )
