"""Sparse responses on the command line and in a configuration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import hepunfold as hu
from tests.cases.large import BandedProblem


@pytest.fixture
def unfold_configuration(run_analysis):
    """Return a function that runs a configuration with these keys, and loads its result."""

    def load_result(**entries):
        outcome = run_analysis(outputs="{result: result.root}", **entries)
        assert outcome.exit_code == 0, outcome.stderr
        return hu.load("result.root")

    return load_result


def test_sparse_npz_files_give_the_result_of_python(unfold_configuration):
    case = BandedProblem(600, 200, 1)
    name, varied = case.build_variation(0)
    sparse.save_npz("counts.npz", case.counts)
    sparse.save_npz("varied.npz", varied.tocoo())
    np.savez("spectra.npz", truth=case.truth_counts, data=case.draw_data())
    result = unfold_configuration(
        response="{migration: counts.npz, truth: spectra.npz:truth}",
        data="spectra.npz:data",
        systematics=f"{{{name}: {{response: varied.npz}}}}",
    )
    expected = case.build_unfolder("ibu").unfold(case.draw_data())
    assert_allclose(result.values, expected.values)
    assert_allclose(result.errors, expected.errors)


def test_axes_of_thnsparse_are_summed_in_response_variation_and_data(
    unfold_configuration, root_objects
):
    path, unused = f"'{root_objects}:fine'", "axis1: '*', axis3: '*'"
    result = unfold_configuration(
        binning="{x: {bins: 5, range: [0, 10]}}",
        response=f"{{migration: {path}, select: {{{unused}}}}}",
        data=f"{{histogram: {path}, select: {{axis2: '*', {unused}}}}}",
        systematics=f"{{same: {{response: {path}}}}}",
    )
    assert_allclose(result.values, [15, 40, 65, 90, 115])


def test_inspect_lists_thnsparse_without_its_grid(run_command, root_objects):
    lines = run_command(f"inspect {root_objects}").output.splitlines()
    (line,) = (line for line in lines if line.split()[:1] == ["fine"])
    assert "400 x 200 x 400 x 200" in line
    assert "response" in line


def test_npz_with_invalid_indices_is_refused(run_command, assert_refused):
    np.savez("bad.npz", format="csr", shape=[2, 2], data=[5.0], indices=[7], indptr=[0, 1, 1])
    np.save("data.npy", [1, 2])
    outcome = run_command("unfold --response bad.npz --data data.npy --method ibu")
    assert_refused(outcome, "cannot be read")
