import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import awkward as ak
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from hepunfold.events.trees import (
    CHUNKS_PER_TASK,
    MAX_CHUNK_ENTRIES,
    MAX_PENDING_TASKS,
    map_tree_tasks,
)

EDGES = [0, 20, 40, 80]
FILE_COUNT = 3
EVENTS_PER_FILE = 300


def generate_branches(seed):
    rng = np.random.default_rng(seed)
    jet_counts, gen_jet_counts = rng.integers(0, 4, (2, EVENTS_PER_FILE))
    return {
        "reco": rng.exponential(30, EVENTS_PER_FILE).astype(np.float32),
        "gen": rng.exponential(30, EVENTS_PER_FILE),
        "w": rng.normal(1, 1, EVENTS_PER_FILE),
        "passed": rng.random(EVENTS_PER_FILE) < 0.8,
        "Jet_pt": ak.unflatten(rng.exponential(30, jet_counts.sum()), jet_counts),
        "Jet_idx": ak.unflatten(rng.integers(-1, 3, jet_counts.sum()), jet_counts),
        "GenJet_pt": ak.unflatten(rng.exponential(30, gen_jet_counts.sum()), gen_jet_counts),
    }


def create_empty_response():
    return hu.Response.empty(EDGES, EDGES)


@pytest.fixture(scope="module")
def events():
    return ak.concatenate([ak.Array(generate_branches(seed)) for seed in range(FILE_COUNT)])


@pytest.fixture(scope="module", params=["mktree", "mkrntuple"])
def file_pattern(request, tmp_path_factory):
    """A glob pattern for files that hold `events` as TTrees or as RNTuples."""
    directory = tmp_path_factory.mktemp("trees with spaces")
    for seed in range(FILE_COUNT):
        with uproot.recreate(directory / f"part{seed}.root") as file:
            getattr(file, request.param)("Events", generate_branches(seed))
    return str(directory / "part*.root")


def test_fill_from_applies_cuts_weights_and_variations(file_pattern, events):
    response = create_empty_response().fill_from(
        file_pattern + ":Events",
        "reco",
        "gen",
        weight="2 * w",
        cut="w > -1",
        measured_cut="passed && reco > 5",
        truth_cut="gen > 3",
        variations={"scaleUp": {"measured": "1.1 * reco"}, "unweighted": {"weight": None}},
    )

    selected = events[events.w > -1]
    reco, gen, w = (selected[name].to_numpy().astype(float) for name in ("reco", "gen", "w"))
    is_measured, has_truth = selected.passed.to_numpy() & (reco > 5), gen > 3
    for simulation, measured, weights in [
        (response.simulation, reco, 2 * w),
        (response.variations["scaleUp"], 1.1 * reco, 2 * w),
        (response.variations["unweighted"], reco, np.ones_like(w)),
    ]:
        matched_weights = weights * (is_measured & has_truth)
        expected_counts = np.histogram2d(measured, gen, [EDGES] * 2, weights=matched_weights)[0]
        expected_truth = np.histogram(gen, EDGES, weights=weights * has_truth)[0]
        expected_measured = np.histogram(measured, EDGES, weights=weights * is_measured)[0]
        assert_allclose(simulation.counts, expected_counts)
        assert_allclose(simulation.truth, expected_truth)
        assert_allclose(simulation.measured, expected_measured)


def test_fill_from_matches_objects_after_cuts(file_pattern, events):
    response = create_empty_response().fill_from(
        file_pattern,
        "Jet_pt",
        "GenJet_pt",
        match="Jet_idx",
        weight="w",
        cut="passed",
        measured_cut="Jet_pt > 10",
        truth_cut="GenJet_pt > 5",
    )

    entries = []
    for event in events[events.passed].tolist():
        unmatched_gen_pt = dict(enumerate(pt if pt > 5 else np.nan for pt in event["GenJet_pt"]))
        for pt, gen_index in zip(event["Jet_pt"], event["Jet_idx"], strict=True):
            if pt > 10:
                entries.append((pt, unmatched_gen_pt.pop(gen_index, np.nan), event["w"]))
        entries += [(np.nan, gen_pt, event["w"]) for gen_pt in unmatched_gen_pt.values()]
    assert response == create_empty_response().fill(*np.transpose(entries))


def test_spectrum_fill_from_equals_fill(file_pattern, events):
    spectrum = hu.Spectrum(EDGES).fill_from(file_pattern, "Jet_pt", weight="w", cut="Jet_idx >= 0")
    assert spectrum == hu.Spectrum(EDGES).fill(events.Jet_pt[events.Jet_idx >= 0], events.w)


def test_fill_from_sums_all_chunks_of_long_tree(tmp_path):
    reco, gen = np.random.default_rng(0).integers(0, 90, (2, MAX_CHUNK_ENTRIES + 1000), np.int8)
    path = tmp_path / "long.root"
    with uproot.recreate(path, compression=None) as file:
        file.mktree("Events", {"reco": reco, "gen": gen})

    variations = {"shift": {"measured": "reco + 1"}}
    response = create_empty_response().fill_from(path, "reco", "gen", variations=variations)

    expected = create_empty_response().fill(reco, gen).fill(reco + 1, gen, variation="shift")
    assert response == expected
    assert hu.Spectrum(EDGES).fill_from(path, "reco") == hu.Spectrum(EDGES).fill(reco)


@pytest.mark.parametrize("use_executor", [False, True])
def test_map_tree_tasks_yields_every_entry_once_in_order(file_pattern, events, use_executor):
    chunk_entries = 17  # the last chunk and the last task of each file are incomplete
    with ThreadPoolExecutor(3) as pool:
        executor = pool if use_executor else None
        tasks = list(
            map_tree_tasks(list, file_pattern, None, ["gen", "Jet_pt"], executor, chunk_entries)
        )

    assert [len(chunks) for chunks in tasks] == [CHUNKS_PER_TASK, 18 - CHUNKS_PER_TASK] * FILE_COUNT
    chunks = [chunk for task_chunks in tasks for chunk in task_chunks]
    assert max(chunk.branches["gen"].values.size for chunk in chunks) == chunk_entries
    for name in ("gen", "Jet_pt"):
        arrays = [chunk.branches[name].to_array() for chunk in chunks]
        assert ak.concatenate(arrays).tolist() == events[name].tolist()


def test_map_tree_tasks_preserves_order_beyond_pending_task_limit(tmp_path):
    entry_indices = np.arange((MAX_PENDING_TASKS + 5) * CHUNKS_PER_TASK)
    with uproot.recreate(tmp_path / "indices.root") as file:
        file.mktree("Events", {"index": entry_indices})

    def read_first_entry(chunks):
        return next(chunks).branches["index"].values[0]

    with ThreadPoolExecutor(2) as executor:
        path = tmp_path / "indices.root"
        first_entries = list(map_tree_tasks(read_first_entry, path, None, ["index"], executor, 1))
    assert_array_equal(first_entries, entry_indices[::CHUNKS_PER_TASK])


def test_fill_from_is_bitwise_independent_of_executor(file_pattern):
    arguments = file_pattern, "Jet_pt[0]", "max(GenJet_pt)"
    serial = create_empty_response().fill_from(*arguments, weight="w")
    process_pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    for executor in (ThreadPoolExecutor(3), process_pool):
        with executor:
            parallel = create_empty_response().fill_from(*arguments, weight="w", executor=executor)
        assert_array_equal(parallel.simulation.sumw, serial.simulation.sumw)


def test_fixed_length_branch_broadcasts_with_per_event_branch_along_events(tmp_path):
    with uproot.recreate(tmp_path / "pairs.root") as file:
        file.mktree("Events", {"pt": np.array([[10.0, 10.0], [10.0, 30.0]]), "n": np.int8([1, 3])})
    spectrum = hu.Spectrum(EDGES).fill_from(tmp_path / "pairs.root", "pt * n")
    assert spectrum.values.tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"measured": "rec"}, "Unknown branch.*Did you mean 'reco'"),
        ({"measured": ["reco", "gen"]}, "measured needs 1"),
        ({"measured": "3"}, "uses no branch"),
        ({"tree": "events"}, "Did you mean 'Events'"),
        ({"files": "missing/*.root"}, "No file matches"),
        ({"cut": "Jet_pt > 30"}, "per object"),
        ({"weight": "Jet_pt"}, "per event"),
        ({"weight": "log(w)"}, "argument of log is out of range"),
        ({"weight": "TMath::Log(w)"}, "weight that is missing"),
        ({"measured": "Jet_pt", "truth": "GenJet_pt"}, "match="),
        ({"measured": "Jet_pt", "truth": "GenJet_pt[Jet_idx]"}, "use match"),
        ({"measured": "Jet_pt", "truth": "Jet_pt", "cut": "GenJet_pt > 1"}, "other objects"),
        ({"variations": {"up": {"weights": "w"}}}, "Did you mean 'weight'"),
        ({"variations": {"up": "w"}}, "variation.*'up'"),
    ],
)
def test_invalid_argument_raises_and_leaves_response_empty(file_pattern, overrides, message):
    response = create_empty_response()
    with pytest.raises(hu.InputError, match=message):
        response.fill_from(
            **{"files": file_pattern, "measured": "reco", "truth": "gen"} | overrides
        )
    assert response == create_empty_response()


def test_fill_from_rejects_duplicate_file(file_pattern):
    files = [file_pattern, file_pattern.replace("*", "1")]
    with pytest.raises(hu.InputError, match="listed twice"):
        create_empty_response().fill_from(files, "reco", "gen")


def test_ambiguous_nested_field_requires_full_name(tmp_path):
    path = tmp_path / "nested.root"
    with uproot.recreate(path) as file:
        fields = {"Jet": ak.Array([[{"pt": 30.0}]]), "Gen": ak.Array([[{"pt": 9.0}]])}
        file.mkrntuple("Events", fields)
    response = create_empty_response().fill_from(path, "Jet.pt", "Gen.pt")
    assert response == create_empty_response().fill(30, 9)
    with pytest.raises(hu.InputError, match="Unknown branch"):
        create_empty_response().fill_from(path, "pt", "Gen.pt")


@pytest.fixture
def empty_tree_path(tmp_path):
    with uproot.recreate(tmp_path / "empty.root") as file:
        file.mktree("Events", {"reco": float, "gen": float})
    return tmp_path / "empty.root"


def test_empty_tree_adds_no_entries(empty_tree_path):
    response = create_empty_response().fill_from(empty_tree_path, "reco", "gen")
    assert response == create_empty_response()


def test_error_names_truncated_file(empty_tree_path, tmp_path):
    (tmp_path / "truncated.root").write_bytes(empty_tree_path.read_bytes()[:200])
    with pytest.raises(hu.InputError, match=r"truncated\.root"):
        create_empty_response().fill_from(tmp_path / "*.root", "reco", "gen")
