import hepunfold as hu
from hepunfold import studies
from tests.cases.reports import (
    simulate_data,
    simulate_response,
)


def test_compare_fails_only_for_biased_method():
    unfolder = hu.Unfolder(simulate_response(1, 10**6, resolution=8), "invert")
    data = simulate_data(2, 10**6, slope=25, resolution=8)
    assert studies.compare(
        unfolder, data, methods={"ibu": {"method": "ibu", "iterations": 200}}
    ).passed
    biased_method = {"method": "bin_by_bin", "bias_uncertainty": False, "shape_correction": False}
    corrected_unfolder = unfolder.replace(shape_correction=True)
    study = studies.compare(corrected_unfolder, data, methods={"bin_by_bin": biased_method})
    assert not study.passed
    assert list(study.results) == ["invert", "bin_by_bin"]
