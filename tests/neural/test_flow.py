import numpy as np
import pytest
from numpy.testing import assert_allclose

from hepunfold.methods.npu_flow import build_flow
from hepunfold.neural import flow
from hepunfold.sampling.importance import draw_weighted_sample
from hepunfold.sampling.look_ahead import LookAhead
from scripts.train_flow import pretrain_flow
from tests.cases.posterior import PosteriorCase, build_narrow_case, load_case


def compute_efficiency(transport_map, parameters=None):
    conditioned_flow, rng = build_flow(parameters, transport_map), np.random.default_rng(0)
    return draw_weighted_sample(transport_map, 4000, rng, conditioned_flow).compute_efficiency()


def test_pretrained_file_is_under_one_megabyte():
    assert len(flow.PRETRAINED_FILE.read_bytes()) < 1e6


def test_log_derivative_matches_finite_difference():
    transport_map, rng = load_case("ill40").build_transport_map("flat"), np.random.default_rng(0)
    conditioned_flow = build_flow(None, transport_map)(transport_map)
    draw_count, step = flow.BATCH_SIZE + 5, 0.01
    noise, whitened = rng.standard_normal(draw_count), rng.standard_normal((40, draw_count))
    means = np.broadcast_to(transport_map.fit.mean, whitened.T.shape)

    (lower, _), (latent, log_derivatives), (upper, _) = (
        conditioned_flow.transform_bin(20, noise + shift, whitened, means)
        for shift in (-step, 0, step)
    )

    assert np.std(latent - noise) > 0.1
    assert_allclose(np.log((upper - lower) / (2 * step)), log_derivatives, atol=1e-3)


def test_sampler_is_traced_once_for_all_bin_counts(monkeypatch):
    traced_shapes, build_bijector = [], flow.build_bijector

    def record_trace(conditioner, offsets):
        traced_shapes.append(offsets.shape)
        return build_bijector(conditioner, offsets)

    flow.compile_sampler()
    monkeypatch.setattr(flow, "build_bijector", record_trace)
    for bin_count in (7, 12, 23):
        assert compute_efficiency(build_narrow_case(bin_count).build_transport_map("flat")) > 0.8
    assert not traced_shapes


def test_features_do_not_depend_on_unit_of_truth():
    case = build_narrow_case(20)
    rescaled_case = PosteriorCase(case.matrix / 1000, case.simulated * 1000, case.measured)
    original, rescaled = (
        LookAhead.from_map(item.build_transport_map("flat")) for item in (case, rescaled_case)
    )
    assert_allclose(rescaled.features, original.features, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "min_efficiency"), [("narrow100", 0.7), ("narrow200", 0.5)])
def test_pretrained_flow_reaches_efficiency_for_narrow_bins(name, min_efficiency):
    """The transport map alone, and so an identity flow, has an efficiency below 0.03."""
    assert compute_efficiency(load_case(name).build_transport_map("gamma")) > min_efficiency


@pytest.mark.slow
@pytest.mark.exhaustive
def test_short_pretraining_raises_efficiency():
    transport_map = load_case("ill40").build_transport_map("gamma")
    assert compute_efficiency(transport_map, pretrain_flow(0.05)._asdict()) > 0.75
