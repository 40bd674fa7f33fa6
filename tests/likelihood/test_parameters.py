import numpy as np

from hepunfold.likelihood.parameters import NOT_FITTED, ParameterKind, ParameterSet

PARAMETERS = ParameterSet.from_counts(
    ["lumi"],
    {ParameterKind.BACKGROUND_STAT: 1, ParameterKind.SIGNAL_STAT: 2},
    truth_bin_mask=np.array([True, False, True]),
    fake_yield_count=1,
)


def test_parameters_are_ordered_by_kind():
    assert PARAMETERS.systematic_names == ("lumi",)
    assert PARAMETERS.names[PARAMETERS.yield_slice] == ("truth_0", "truth_2", "fakes_0")
    assert PARAMETERS.get_names(ParameterKind.SIGNAL_STAT) == ("response_stat_0", "response_stat_1")
    assert PARAMETERS.get_names(ParameterKind.FAKE_STAT) == ()
    assert PARAMETERS.get_names(ParameterKind.BACKGROUND_STAT) == ("background_stat_2",)
    assert PARAMETERS.index_by_truth_bin.tolist() == [4, NOT_FITTED, 5]


def test_nuisances_are_constrained_and_yields_are_bounded():
    assert PARAMETERS.constraint_precisions.tolist() == [1] * 4 + [0] * 3
    assert PARAMETERS.lower.tolist() == [-np.inf] * 4 + [0] * 3


def test_replace_yield_bounds_leaves_original_unchanged():
    bounds = [[1, 2, 0], [5, np.inf, 9]]

    assert PARAMETERS.replace_yield_bounds(np.array(bounds)).yield_bounds.tolist() == bounds
    assert PARAMETERS.upper.tolist() == [np.inf] * 7


def test_expand_to_truth_bins_omits_fakes_and_includes_interpolated_bins():
    extended_parameters = PARAMETERS.append_interpolated_bins(np.array([1]))

    assert PARAMETERS.expand_to_truth_bins(np.array([7, 8, 9])).tolist() == [7, 0, 8]
    assert extended_parameters.expand_to_truth_bins(np.array([7, 8, 9, 5])).tolist() == [7, 5, 8]
