import numpy as np
import pytest

import hepunfold as hu
from hepunfold import studies
from hepunfold.studies.pseudo_data import AsimovDataset
from hepunfold.studies.unfolder_variants import remove_data_variations
from tests.cases.reports import (
    build_systematics,
    simulate_data,
    simulate_response,
)

RESPONSE = simulate_response(1)
DATA = simulate_data(2, slope=35)


@pytest.mark.parametrize("method", ["ibu", "svd", "tikhonov", "profile"])
def test_recommended_regularization_passes_stress_test(method):
    unfolder = hu.Unfolder(simulate_response(1, resolution=8), method)
    data = simulate_data(2, slope=35, resolution=8)
    study = studies.scan(unfolder, data)
    assert study.largest_bias.max() > 1
    assert study.total[study.values == study.recommended] < study.total[study.largest_bias.argmin()]
    assert studies.stress(unfolder.replace(**{study.option: study.recommended}), data).passed


@pytest.mark.parametrize("method", ["ibu", "ids"])
@pytest.mark.parametrize("fake_model", ["share", "bin"])
def test_scan_matches_separate_unfoldings(method, fake_model):
    systematics = [hu.Systematic("scale", data=DATA.values() * 1.01), *build_systematics()]
    unfolder = hu.Unfolder(RESPONSE, method, systematics=systematics, fake_model=fake_model)
    study = studies.scan(unfolder, DATA, values=[1, 3, 7])
    truth = studies.non_closure(unfolder, DATA).truth
    problem = unfolder.problem
    nominal_data = AsimovDataset.from_simulation(problem, problem, unfolder.read(DATA)).data
    for index, count in enumerate(study.values):
        single_unfolder = unfolder.replace(iterations=count, bias_uncertainty=False)
        errors = single_unfolder.unfold(DATA).errors
        assert study.uncertainty[index] ** 2 == pytest.approx(
            (errors**2 / truth).sum() / truth.sum()
        )
        bias = np.abs(studies.non_closure(single_unfolder, DATA).relative * truth / errors).max()
        biases = studies.stress(single_unfolder, DATA).biases
        nominal_errors = remove_data_variations(single_unfolder).unfold(nominal_data).errors
        pulls = [biases[label] / nominal_errors for label in ("rising", "falling", "bump")]
        assert study.largest_bias[index] == pytest.approx(max(bias, np.abs(pulls).max()))


def test_scan_recommends_more_iterations_for_more_data_and_none_for_invert():
    unfolder = hu.Unfolder(simulate_response(1, resolution=8), "ibu", response_errors=None)
    small_data, large_data = (
        simulate_data(2, event_count, slope=35, resolution=8) for event_count in (2000, 200_000)
    )
    assert (
        studies.scan(unfolder, small_data).recommended
        < studies.scan(unfolder, large_data).recommended
    )
    assert studies.scan(unfolder.replace(method="invert"), small_data).recommended is None
