"""The bootstrap replicas of a spectrum."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import awkward as ak
import numpy as np
import pytest
import uproot
from scipy import stats

import hepunfold as hu
from hepunfold.cli.merge import merge_files
from hepunfold.events.event_keys import compute_event_keys, draw_random_words
from hepunfold.events.replica_sums import draw_weight_deviations

EDGES = [0, 1, 2, 4]


def create_spectrum(replica_count=10):
    return hu.Spectrum(EDGES, replicas=replica_count)


@pytest.fixture(scope="module")
def events():
    rng = np.random.default_rng(0)
    counts = rng.poisson(2, 3000)
    return {
        "x": ak.unflatten(rng.exponential(1.5, counts.sum()), counts),
        "weight": rng.normal(1, 1, counts.size),
        "run": np.arange(counts.size, dtype=np.int32) // 1000,
        "event": np.arange(counts.size, dtype=np.uint64) % 1000 + 2**60,
    }


def fill_events(events, selection=slice(None), is_weighted=False):
    x, weight, run, event = (column[selection] for column in events.values())
    return create_spectrum().fill(x, weight if is_weighted else None, event=(run, event))


def test_random_words_equal_the_splitmix64_reference_sequence():
    words = draw_random_words(np.array([1234567], np.uint64), 2)
    assert words.tolist() == [[6457827717110365317, 3203168211198807973]]


def test_weights_of_an_event_never_change():
    replicas = create_spectrum().fill([0.5], event=(1, [2])).replicas
    assert replicas[:, 0].tolist() == [1, 0, 1, 2, 3, 0, 1, 0, 1, 0]


def test_weights_are_independent_poisson_variables():
    weights = 1 + draw_weight_deviations(compute_event_keys([np.arange(20_000)]), 50)
    counts = np.bincount(np.minimum(weights, 6).astype(int).ravel())
    probabilities = np.append(stats.poisson.pmf(range(6), 1), stats.poisson.sf(5, 1))
    assert stats.chisquare(counts, weights.size * probabilities).pvalue > 1e-3
    # Between replicas, and between consecutive events.
    correlations = np.corrcoef(np.hstack([weights[1:], weights[:-1]]).T)
    pulls = correlations[np.triu_indices(100, 1)] * len(weights) ** 0.5
    assert np.abs(pulls).max() < 5
    assert pulls.std() == pytest.approx(1, abs=0.05)


def test_replicas_equal_histograms_with_the_event_weights(events):
    keys = compute_event_keys([events["run"], events["event"]])
    weights = (1 + draw_weight_deviations(keys, 10).T) * events["weight"]
    x, counts = ak.to_numpy(ak.flatten(events["x"])), ak.to_numpy(ak.num(events["x"]))
    expected = [np.histogram(x, EDGES, weights=np.repeat(row, counts))[0] for row in weights]
    np.testing.assert_allclose(fill_events(events, is_weighted=True).replicas, expected)


def test_replicas_do_not_depend_on_chunks_order_or_dtype(events):
    expected = fill_events(events)
    chunks = np.split(np.random.default_rng(1).permutation(3000), [0, 1, 700])
    total = sum(pickle.loads(pickle.dumps(fill_events(events, chunk))) for chunk in chunks)
    np.testing.assert_array_equal(total.replicas, expected.replicas)

    counts = ak.to_numpy(ak.num(events["x"]))
    identifiers = events["run"].astype(float), events["event"].astype(np.int64)
    flat_identifiers = tuple(np.repeat(column, counts) for column in identifiers)
    assert create_spectrum().fill(ak.flatten(events["x"]), event=flat_identifiers) == expected


def test_trees_give_the_replicas_of_arrays_with_any_executor(events, tmp_path):
    for index, rows in enumerate([slice(1234), slice(1234, None)]):
        with uproot.recreate(tmp_path / f"data{index}.root") as file:
            file["Events"] = {name: column[rows] for name, column in events.items()}
    arguments = {"values": "x", "weight": "weight", "event": ["run", "event"]}
    serial = create_spectrum().fill_from(tmp_path / "data*.root", **arguments)
    with ThreadPoolExecutor(2) as executor:
        parallel = create_spectrum().fill_from(
            tmp_path / "data*.root", **arguments, executor=executor
        )
    np.testing.assert_array_equal(parallel.replicas, serial.replicas)
    assert serial == fill_events(events, is_weighted=True)


def test_saved_spectra_are_merged_scaled_and_filled_further(events, tmp_path):
    paths = [str(tmp_path / f"{name}.root") for name in ("first", "second", "sum")]
    hu.save(fill_events(events, slice(1000)), paths[0])
    hu.save(fill_events(events, slice(1000, 2000)), paths[1])
    merge_files(paths[:2], paths[2])
    total = hu.load(paths[2]).fill(events["x"][2000:], event=(2, events["event"][2000:]))
    np.testing.assert_array_equal((2 * total).replicas, 2 * fill_events(events).replicas)


def test_cross_covariance_has_the_noise_of_16_rows_for_each_replica():
    rng = np.random.default_rng(2)
    x = rng.normal(size=20_000)
    y, edges = 0.9 * x + 0.3 * rng.normal(size=x.size), np.linspace(-2, 2, 21)
    spectra = [hu.Spectrum(edges, replicas=200).fill(v, event=np.arange(x.size)) for v in (x, y)]
    first, second = (spectrum.to_histogram("").replicas.deviations for spectrum in spectra)
    residuals = first.T @ second / len(first) - np.histogram2d(x, y, [edges, edges])[0]
    noise = residuals / np.sqrt(np.outer(spectra[0].variances, spectra[1].variances))
    assert np.sqrt(np.mean(noise**2)) == pytest.approx(3200**-0.5, rel=0.2)


def test_event_numbers_that_restart_in_each_chunk_give_a_warning():
    x = np.random.default_rng(3).uniform(0, 4, (3, 500))
    spectrum = sum(create_spectrum(200).fill(chunk, event=np.arange(500)) for chunk in x)
    with pytest.warns(hu.UnfoldingWarning, match="event numbers repeat"):
        spectrum.to_histogram("The data")


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (None, "replicas=10 requires event"),
        ([1.5, 2], "must hold integers"),
        ([1, None], "must hold integers"),
        (np.array([1, 2**24 + 1], np.float32), "too large to be exact"),
        ((7, [1, 2]), "event has 2 columns"),
        ([1, 2, 3], "equal lengths"),
    ],
)
def test_invalid_event_numbers_fill_nothing(event, message):
    spectrum = create_spectrum().fill([0.5], event=[0])
    with pytest.raises(hu.InputError, match=message):
        spectrum.fill([0.5, 1.5], event=event)
    assert spectrum == create_spectrum().fill([0.5], event=[0])


def test_invalid_replica_counts_are_rejected():
    with pytest.raises(hu.InputError, match="replicas must be an integer"):
        create_spectrum(-1)
    with pytest.raises(hu.InputError, match="replicas=10 and replicas=0"):
        create_spectrum() + hu.Spectrum(EDGES)
