import pickle

import numpy as np
import pytest

import hepunfold as hu

PRIOR = [500.0, 1000.0]


def unfold_two_bins(method, **options):
    response = hu.Response([[80, 20], [20, 80]], truth=[125, 125])
    systematics = [hu.Systematic("lumi", scale=0.02, group="global")]
    return hu.Unfolder(response, method, systematics=systematics, **options).unfold([600, 900])


@pytest.fixture(params=["original", "unpickled", "loaded"])
def result(request, tmp_path):
    result = unfold_two_bins("fbu", samples=200)
    if request.param == "unpickled":
        return pickle.loads(pickle.dumps(result))
    if request.param == "loaded":
        hu.save(result, tmp_path / "result.root")
        return hu.load(tmp_path / "result.root")
    return result


@pytest.mark.parametrize("name", ["method", "values", "settings", "new_attribute"])
def test_attribute_assignment_raises(result, name):
    with pytest.raises(AttributeError):
        setattr(result, name, None)


def test_arrays_are_read_only(result):
    arrays = [result.values, result.errors, result.cov, result.samples, result.mode]
    arrays += [*result.interval(), *result.uncertainties.values(), *result.groups.values()]
    arrays += [result.binning.axes[0].edges]
    for array in arrays:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


@pytest.mark.parametrize("name", ["settings", "group_of", "diagnostics", "pulls", "uncertainties"])
def test_mappings_reject_item_assignment(result, name):
    with pytest.raises(TypeError):
        getattr(result, name)["lumi"] = None


def test_modifying_returned_objects_leaves_result_unchanged(result):
    expected_text, expected_correlation = repr(result), result.correlation.copy()
    result.diagnostics["unconstrained"].append(0)
    result.diagnostics["prior_dominated"].append(1)
    result.correlation[:] = 0
    result.hist.reset()
    assert repr(result) == expected_text
    assert np.array_equal(result.correlation, expected_correlation)
    assert result.hist.values().all()


def test_settings_do_not_alias_options():
    prior = np.array(PRIOR)
    result = unfold_two_bins("ibu", prior=prior)
    prior[0] = 1
    result.settings["prior"][1] = 1
    assert result.settings["prior"].tolist() == PRIOR


def test_missing_samples_raise_attribute_error():
    result = unfold_two_bins("invert")
    assert not hasattr(result, "samples")
    with pytest.raises(hu.HepunfoldError, match="invert result has no samples"):
        _ = result.samples
