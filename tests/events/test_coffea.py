import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu

processor = pytest.importorskip("coffea.processor")

from coffea.nanoevents import NanoAODSchema  # noqa: E402

from tests.events.jet_processor import (  # noqa: E402
    ETA_EDGES,
    PT_EDGES,
    SCALE_BY_VARIATION,
    JetProcessor,
    create_empty_response,
)

pytestmark = pytest.mark.filterwarnings("ignore:Missing cross-reference:RuntimeWarning")

BRANCH_NAMES = ["Jet_pt", "Jet_eta", "Jet_genJetIdx", "GenJet_pt", "GenJet_eta", "genWeight"]
BIN_COUNT = 6
NO_BIN = -1  # indexes the last row (misses) or the last column (fakes)


def find_flat_bin(pt, eta):
    if not (PT_EDGES[0] <= pt < PT_EDGES[-1] and abs(eta) < ETA_EDGES[-1]):
        return NO_BIN
    return 2 * sum(pt >= edge for edge in PT_EDGES[1:]) + int(abs(eta) >= ETA_EDGES[1])


def compute_reference_sums(events, scale):
    """Return the response's sums of weights and of squared weights, from a loop over jets."""
    sums = np.zeros((2, BIN_COUNT + 1, BIN_COUNT + 1))
    for event in events:
        increment = event["genWeight"], event["genWeight"] ** 2
        truth_bins = map(find_flat_bin, event["GenJet_pt"], event["GenJet_eta"], strict=True)
        unmatched_bins = dict(enumerate(truth_bins))
        jets = zip(event["Jet_pt"], event["Jet_eta"], event["Jet_genJetIdx"], strict=True)
        for pt, eta, gen_index in jets:
            truth_bin = unmatched_bins.pop(gen_index, NO_BIN)
            sums[:, find_flat_bin(pt * scale, eta), truth_bin] += increment
        for truth_bin in unmatched_bins.values():
            sums[:, NO_BIN, truth_bin] += increment
    sums[:, NO_BIN, NO_BIN] = 0
    return sums


def compute_reference_covariance(events):
    cov = np.zeros((BIN_COUNT, BIN_COUNT))
    for event in events:
        bins = map(find_flat_bin, event["Jet_pt"], event["Jet_eta"], strict=True)
        counts = np.bincount([index for index in bins if index != NO_BIN], minlength=BIN_COUNT)
        cov += event["genWeight"] ** 2 * np.outer(counts, counts)
    return cov


def assert_sums_close(response, expected_sums):
    simulations = {"nominal": response.simulation, **response.variations}
    assert simulations.keys() == expected_sums.keys()
    for name, simulation in simulations.items():
        sums = [simulation.sumw, simulation.sumw2]
        assert_allclose(sums, expected_sums[name], rtol=1e-12, atol=1e-9)


@pytest.fixture(scope="module")
def nanoaod_path(find_external_file):
    return str(find_external_file("nano_tt_v12.root"))


@pytest.fixture(scope="module")
def events(nanoaod_path):
    with uproot.open(nanoaod_path) as file:
        return file["Events"].arrays(BRANCH_NAMES).tolist()


@pytest.fixture(scope="module")
def expected_sums(events):
    return {
        name: compute_reference_sums(events, scale) for name, scale in SCALE_BY_VARIATION.items()
    }


@pytest.fixture(scope="module")
def dask_client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client


@pytest.fixture(
    params=[
        "iterative",
        pytest.param("futures", marks=pytest.mark.slow),
        pytest.param("dask", marks=pytest.mark.slow),
    ]
)
def coffea_executor(request):
    if request.param == "dask":
        return processor.DaskExecutor(client=request.getfixturevalue("dask_client"), status=False)
    if request.param == "futures":
        return processor.FuturesExecutor(workers=2, status=False)
    return processor.IterativeExecutor(status=False)


def test_processor_matches_reference_loop(coffea_executor, nanoaod_path, events, expected_sums):
    runner = processor.Runner(executor=coffea_executor, schema=NanoAODSchema, chunksize=70)
    fileset = {"ttbar": {"files": {nanoaod_path: "Events"}}}

    output = runner(fileset, processor_instance=JetProcessor())["ttbar"]

    assert_sums_close(output["response"], expected_sums)
    assert_sums_close(output["aligned_response"], {"nominal": expected_sums["nominal"]})
    assert_allclose(output["data"].cov, compute_reference_covariance(events), rtol=1e-12)
    assert output["data"] == hu.Spectrum(output["data"].binning, replicas=20).fill_from(
        f"{nanoaod_path}:Events",
        ["Jet_pt", "abs(Jet_eta)"],
        weight="genWeight",
        event=["run", "event"],
    )
    result = hu.Unfolder(output["response"], "invert").unfold(output["data"])
    expected_sumw, _ = expected_sums["nominal"]
    assert_allclose(result.values.ravel(), expected_sumw[:, :BIN_COUNT].sum(axis=0))
    assert "jes" in result.uncertainties
    assert result.hist.axes.name == ("pt_gen", "eta_gen")


@pytest.mark.parametrize("use_dask", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fill_from_nanoaod_matches_reference_loop(use_dask, nanoaod_path, expected_sums, request):
    response = create_empty_response().fill_from(
        f"{nanoaod_path}:Events",
        ["Jet_pt", "abs(Jet_eta)"],
        ["GenJet_pt", "abs(GenJet_eta)"],
        weight="genWeight",
        match="Jet_genJetIdx",
        variations={
            name: {"measured": [f"{SCALE_BY_VARIATION[name]} * Jet_pt", "abs(Jet_eta)"]}
            for name in ("jesUp", "jesDown")
        },
        executor=request.getfixturevalue("dask_client").get_executor() if use_dask else None,
    )
    assert_sums_close(response, expected_sums)
