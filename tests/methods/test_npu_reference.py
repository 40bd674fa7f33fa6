import numpy as np
import pytest

import hepunfold as hu
from tests.cases.posterior import assert_moments_close, load_case
from tests.outputs.saved_examples import SAVED_DIRECTORY


def test_paper_recipe_approximates_two_bin_posterior():
    case = load_case("two_bin")
    data = case.measured // 100
    expected = case.build_unfolder("fbu", prior="flat").unfold(data)
    unfolder = case.build_unfolder("npu", recipe="paper", epochs=150)

    result = unfolder.unfold(data)

    assert_moments_close(result, expected.values, expected.errors, mean_sigmas=0.5, std_rtol=0.3)
    assert np.abs((result.mode - expected.mode) / expected.errors).max() < 0.5
    assert result.log_prob(result.mode) >= result.log_prob(result.samples).max() - 1e-3
    assert unfolder.unfold_many([data]).values[0] == pytest.approx(result.values, rel=0.01)


def test_format_1_file_reproduces_density_of_paper_recipe():
    """The expected numbers are from the version that saved the file."""
    result = hu.load(SAVED_DIRECTORY / "unfolder_npu_paper.root").unfold([600, 450, 300])
    spectra = np.array([[790, 480, 360], [750, 520, 340], [830, 450, 400]])
    assert not result.diagnostics["retrained"]
    assert result.log_prob(spectra) == pytest.approx([-13.02227, -14.29217, -14.59264], abs=1e-3)
    assert result.values == pytest.approx([790.256, 481.428, 363.500], abs=0.01)
    assert result.errors == pytest.approx([38.088, 32.969, 25.375], abs=0.01)
    assert result.mode == pytest.approx([791.447, 479.804, 363.334], abs=0.1)
