"""The contract that every method satisfies, and the options of `Unfolder`."""

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.methods import METHODS

COUNTS = np.array([[700, 100, 0, 0], [150, 500, 90, 0], [0, 80, 300, 40], [0, 0, 60, 200]])
TRUTH = np.array([1000, 800, 600, 300])
RESPONSE = hu.Response(COUNTS, truth=TRUTH)
SIGNAL = np.array([8200, 7300, 4100, 2700])
BACKGROUND = np.array([100, 50, 20, 10])
DATA = SIGNAL + BACKGROUND
INVERTED_SIGNAL = np.linalg.solve(RESPONSE.matrix, SIGNAL)


@pytest.fixture(scope="module", params=METHODS)
def unfolder(request):
    """An unfolder for each method."""
    systematics = [hu.Systematic("lumi", scale=0.02)]
    unfolder = hu.Unfolder(RESPONSE, request.param, background=BACKGROUND, systematics=systematics)
    return unfolder.fit(SIGNAL)


@pytest.fixture(scope="module")
def result(unfolder):
    return unfolder.unfold(DATA)


def test_values_are_close_to_matrix_inversion(result):
    assert result.values == pytest.approx(INVERTED_SIGNAL, rel=0.1)


def test_uncertainties_are_covariances_that_sum_to_total(result):
    sources = [source for source in result.uncertainties if source != "regularization"]
    assert sources == ["data", "response", "background", "lumi"]
    assert sum(result.uncertainties.values()) == pytest.approx(result.cov)
    for cov in result.uncertainties.values():
        assert cov == pytest.approx(cov.T)
        assert np.linalg.eigvalsh(cov).min() > -1e-9 * result.cov.max()
        assert np.diag(cov).min() > 0


def test_interval_half_width_matches_errors(result):
    lower, upper = result.interval()
    assert (upper - lower) / 2 == pytest.approx(result.errors, rel=0.05)


def test_diagnostics_include_common_keys(result):
    assert {"chi2", "ndf", "p_value", "ignored", "unconstrained"} <= set(result.diagnostics)


def test_unfold_is_reproducible(unfolder, result):
    assert np.array_equal(unfolder.unfold(DATA).cov, result.cov)


def test_unfold_many_matches_unfold(unfolder, result):
    batch = unfolder.unfold_many([DATA, DATA])
    assert batch.values[1] == pytest.approx(result.values, rel=0.005)
    assert batch.errors[1] == pytest.approx(result.errors, rel=0.05)


def test_values_are_read_only(result):
    with pytest.raises(ValueError, match="read-only"):
        result.values[0] = 0


@pytest.mark.parametrize("method", ["fbu", "profile", "ibu", "invert", "tikhonov"])
def test_unfold_reports_bins_without_simulated_signal(method):
    # Truth bin 4 has zero efficiency, truth bin 5 is empty, and measured bin 4 has no signal.
    response = hu.Response(np.pad(COUNTS, [(0, 1), (0, 2)]), truth=[*TRUTH, 50, 0])

    result = hu.Unfolder(response, method).unfold([*SIGNAL, 7])

    assert result.values[:4] == pytest.approx(INVERTED_SIGNAL, rel=0.05)
    assert np.isnan(result.values[4])
    assert result.errors[4] == np.inf
    assert not result.cov[4, :4].any()
    assert result.values[5] == result.errors[5] == 0
    assert result.diagnostics["unconstrained"] == [4]
    assert result.diagnostics["ignored"] == {4: 7}
    with pytest.raises(hu.InputError, match="no signal, fakes or background"):
        hu.Unfolder(response, method).unfold([*SIGNAL, 700])


@pytest.mark.parametrize("method", ["fbu", "profile", "ibu", "invert"])
def test_result_is_invariant_under_bin_permutation(method):
    rng = np.random.default_rng(0)
    rows, columns = rng.permutation(4), rng.permutation(4)
    expected = hu.Unfolder(RESPONSE, method).unfold(SIGNAL)

    permuted_response = hu.Response(COUNTS[rows][:, columns], truth=TRUTH[columns])
    result = hu.Unfolder(permuted_response, method).unfold(SIGNAL[rows])

    tolerance = 0.05 if method == "fbu" else 1e-4  # fbu has sampling noise
    assert np.abs((result.values - expected.values[columns]) / result.errors).max() < tolerance
    assert result.errors == pytest.approx(expected.errors[columns], rel=tolerance)


@pytest.mark.parametrize("method", ["fbu", "profile"])
def test_ndf_excludes_truth_bin_at_lower_bound(method):
    response = hu.Response.from_matrix([[0.5, 0], [0.3, 0.4], [0, 0.4]])
    unfolder, data = hu.Unfolder(response, method), [500, 250, 0]
    assert unfolder.unfold(data).diagnostics["ndf"] == 2
    assert hu.studies.refolding(unfolder, data).ndf == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "bayes"}, "Valid: npu, fbu"),
        ({"iteration": 3}, "Did you mean 'iterations'"),
        ({"fake_model": "drop"}, "Valid: share, bin, subtract"),
        ({"seed": -1}, "seed"),
        ({"max_unexpected": "all"}, "max_unexpected"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Unfolder(RESPONSE, **{"method": "ibu", **options})


def test_oversized_likelihood_is_rejected_at_construction(monkeypatch):
    response = hu.Response.from_matrix(np.eye(2001))
    monkeypatch.setenv("HEPUNFOLD_MEMORY_LIMIT", "0.1")
    with pytest.raises(hu.InputError, match=r"2,001 parameters needs about .* of memory"):
        hu.Unfolder(response)


def test_replace_with_other_method_keeps_only_common_options():
    unfolder = hu.Unfolder(RESPONSE, "ibu", background=BACKGROUND, iterations=2, fake_model="bin")
    replaced = unfolder.replace(method="invert")
    assert replaced.options == {"fake_model": "bin"}
    assert replaced.unfold(DATA).values == pytest.approx(INVERTED_SIGNAL)


def test_background_of_existing_problem_cannot_be_replaced():
    unfolder = hu.Unfolder(RESPONSE, "ibu")
    with pytest.raises(hu.InputError, match="Unknown option of ibu 'background'"):
        unfolder.replace(background=BACKGROUND)
    with pytest.raises(hu.InputError, match="not a Problem"):
        hu.Unfolder(unfolder.problem, "ibu", background=BACKGROUND)
