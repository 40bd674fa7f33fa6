import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.methods import npu, npu_flow
from hepunfold.neural import flow
from tests.cases.posterior import (
    GENERATED_CASES,
    STORED_CASES,
    assert_moments_close,
    build_narrow_case,
    load_case,
    load_reference_moments,
)


@pytest.fixture(scope="module")
def case():
    return load_case("ill40")


@pytest.fixture(scope="module")
def tuned_unfolder(case):
    return case.build_unfolder("npu").fit(case.measured)


@pytest.fixture
def flow_calls(monkeypatch):
    """The list of the bins that the flow has transformed."""
    indices, transform_bin = [], flow.ConditionedFlow.transform_bin

    def record_call(self, index, *arguments):
        indices.append(index)
        return transform_bin(self, index, *arguments)

    monkeypatch.setattr(flow.ConditionedFlow, "transform_bin", record_call)
    return indices


def test_pretrained_flow_doubles_efficiency_without_training(case):
    unfolder = case.build_unfolder("npu")

    result = unfolder.unfold(case.measured)

    assert_moments_close(result, *load_reference_moments("ill40", "gamma"))
    assert result.diagnostics["flow_used"] and result.diagnostics["efficiency"] > 0.9
    assert result.diagnostics["guide_efficiency"] < 0.55
    assert not result.diagnostics["retrained"] and unfolder.estimator.get_state() is None
    assert result.samples.shape == (10_000, 40)


def test_unweighted_flow_samples_match_reference_posterior(case):
    """The transport map alone misses a mean by 0.11 sigma and a width by 9%."""
    result = case.build_unfolder("npu", exact=False).unfold(case.measured)

    assert_moments_close(result, *load_reference_moments("ill40", "gamma"))
    assert result.diagnostics["efficiency"] > 0.9
    assert len(np.unique(result.samples, axis=0)) == len(result.samples)


def test_equal_seeds_give_equal_samples(case):
    first, second = (case.build_unfolder("npu", samples=1000).unfold(case.measured) for _ in "ab")
    assert np.array_equal(first.samples, second.samples)


def test_unfold_skips_flow_without_bins_near_bounds(flow_calls):
    response = hu.Response.from_matrix([[0.8, 0.2], [0.2, 0.8]])
    npu_result, fbu_result = (
        hu.Unfolder(response, method).unfold([6000, 9000]) for method in ("npu", "fbu")
    )
    assert not flow_calls and not npu_result.diagnostics["flow_used"]
    assert np.array_equal(npu_result.samples, fbu_result.samples)


@pytest.mark.parametrize("name", ["falling20", "narrow80"])
def test_unfold_rejects_harmful_flow(monkeypatch, name):
    case, pretrained = load_case(name), flow.load_pretrained_parameters()
    harmful = pretrained._replace(output_layer=pretrained.output_layer + 0.5)
    monkeypatch.setattr(flow, "load_pretrained_parameters", lambda: harmful)
    result = case.build_unfolder("npu", samples=1000).unfold(case.measured)
    assert not result.diagnostics["flow_used"]


def test_batches_and_studies_skip_flow_where_map_is_faster(flow_calls):
    case = load_case("falling20")
    unfolder = case.build_unfolder("npu", samples=1000)
    bootstraps = np.random.default_rng(1).poisson(case.measured, (3, 40))

    batch = unfolder.unfold_many(bootstraps)
    hu.studies.coverage(unfolder, case.measured, toys=10)

    assert not flow_calls and unfolder.estimator.get_state() is None
    assert np.array_equal(
        batch.values, unfolder.replace(method="fbu", samples=1000).unfold_many(bootstraps).values
    )


@pytest.mark.slow
def test_unfold_many_uses_flow_for_narrow_bins(flow_calls):
    case = build_narrow_case(50)
    unfolder = case.build_unfolder("npu", samples=4000)
    bootstraps = np.random.default_rng(1).poisson(case.measured, (2, 50))

    batch = unfolder.unfold_many(bootstraps)

    assert flow_calls.count(0) > len(bootstraps)
    expected = case.build_unfolder("fbu").unfold(bootstraps[-1])
    assert np.abs((batch.values[-1] - expected.values) / expected.errors).max() < 0.1
    assert batch.errors[-1] == pytest.approx(expected.errors, rel=0.07)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_unfold_raises_input_error_in_forked_process(case):
    unfolder = case.build_unfolder("npu", samples=1000)
    unfolder.unfold(case.measured)
    executor = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork"))
    with executor, pytest.raises(hu.InputError, match="spawn"):
        executor.submit(unfolder.unfold, case.measured).result(timeout=60)


@pytest.mark.slow
def test_fine_tuned_flow_serves_similar_data(case, tuned_unfolder):
    state, pretrained = tuned_unfolder.estimator.get_state(), flow.load_pretrained_parameters()
    assert not np.array_equal(state["flow"]["output_layer"], pretrained.output_layer)

    result = tuned_unfolder.unfold(case.measured)
    assert_moments_close(result, *load_reference_moments("ill40", "gamma"))
    data = np.random.default_rng(1).poisson(3 * case.measured)
    assert tuned_unfolder.unfold(data).diagnostics["efficiency"] > 0.85
    assert tuned_unfolder.estimator.get_state() is state


@pytest.mark.slow
def test_pretrained_flow_replaces_fine_tuned_flow_for_other_data(case, tuned_unfolder):
    data = np.random.default_rng(2).poisson(case.measured / 30)
    result = tuned_unfolder.replace(samples=1000).unfold(data)
    expected = case.build_unfolder("npu", samples=1000).unfold(data)
    assert np.array_equal(result.samples, expected.samples)


@pytest.mark.slow
def test_fine_tuned_flow_survives_saving_and_pickling(case, tuned_unfolder, tmp_path):
    unfolder = tuned_unfolder.replace(samples=1000)
    hu.save(unfolder, path := tmp_path / "tuned.root")
    expected = unfolder.unfold(case.measured)
    for restored_unfolder in (hu.load(path), pickle.loads(pickle.dumps(unfolder))):
        assert np.array_equal(restored_unfolder.unfold(case.measured).samples, expected.samples)


@pytest.mark.slow
def test_unfold_fine_tunes_once_where_that_saves_time(case, monkeypatch):
    monkeypatch.setattr(npu_flow, "FINE_TUNING_GAIN", 1e6)
    monkeypatch.setattr(
        npu, "fine_tune_flow", lambda *_: flow.load_pretrained_parameters()._asdict()
    )
    unfolder = case.build_unfolder("npu", samples=1000)
    flags = [unfolder.unfold(case.measured).diagnostics["retrained"] for _ in range(2)]
    assert flags == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STORED_CASES, *GENERATED_CASES])
def test_npu_matches_reference_moments_with_efficiency_of_map_or_better(name):
    case = load_case(name)
    result = case.build_unfolder("npu").unfold(case.measured)
    assert_moments_close(result, *load_reference_moments(name, "gamma"))
    map_efficiency = case.build_unfolder("fbu").unfold(case.measured).diagnostics["efficiency"]
    assert result.diagnostics["efficiency"] > map_efficiency - 0.02


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("prior", ["flat", "gamma"])
@pytest.mark.parametrize("name", STORED_CASES)
def test_npu_matches_reference_moments_for_ten_seeds(name, prior):
    case = load_case(name)
    for seed in range(10):
        result = case.build_unfolder("npu", prior=prior, seed=seed).unfold(case.measured)
        assert_moments_close(result, *load_reference_moments(name, prior))


@pytest.mark.slow
def test_npu_matches_fbu_under_smooth_prior():
    case = load_case("falling20")
    expected = case.build_unfolder("fbu", prior="smooth", samples=50_000).unfold(case.measured)
    result = case.build_unfolder("npu", prior="smooth").unfold(case.measured)
    assert_moments_close(result, expected.values, expected.errors)
