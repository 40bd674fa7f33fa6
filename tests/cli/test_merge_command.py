import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cli.example_inputs import DATA, EDGES

JOB_COUNT = 3


@pytest.fixture
def job_totals(tmp_path):
    """The response and spectrum of all events. Each job<index>.root has a third of them."""
    rng = np.random.default_rng(0)
    events = rng.uniform(0, 4, (2, 900))
    events = np.vstack([events[0] + rng.normal(0, 0.3, 900), events])

    def fill_objects(measured, truth, weights):
        response = hu.Response.empty(EDGES, EDGES).fill(measured, truth, weights)
        response.fill(1.1 * measured, truth, weights, variation="scale")
        return response, hu.Spectrum(EDGES).fill(measured)

    for index in range(JOB_COUNT):
        response, spectrum = fill_objects(*events[:, index::JOB_COUNT])
        hu.save(response, tmp_path / f"job{index}.root")
        hu.save(spectrum, f"{tmp_path}/job{index}.root:data")
    return fill_objects(*events)


def test_merge_equals_single_job(run_command, job_totals):
    response, spectrum = job_totals

    run_command("merge", "job0.root", "job1.root", "job2.root", "-o", "sum.root")

    assert hu.load("sum.root") == response
    assert hu.load("sum.root:data") == spectrum
    run_command("unfold", "--response=sum.root", "--data=sum.root:data", "--method=ibu", "-oa.root")
    assert_allclose(hu.load("a.root").cov, hu.Unfolder(response, "ibu").unfold(spectrum).cov)


def test_merge_adds_selected_directory_to_existing_file(run_command, job_totals):
    response, spectrum = job_totals
    hu.save(response, "sum.root")

    paths = [f"job{index}.root:data" for index in range(JOB_COUNT)]
    run_command("merge", *paths, "-o", "sum.root:spectrum")

    assert hu.load("sum.root:spectrum") == spectrum
    assert hu.load("sum.root") == response


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("job0.root ./job0.root -o sum.root", "counted twice"),
        ("job0.root job1.root -o job1.root", "one of the inputs"),
        ("job0.root other.root -o sum.root", "Run that job again"),
        ("job0.root:data other.root -o sum.root", "'other.root' cannot be added"),
        ("job0.root result.root -o sum.root", "contains a Result"),
        ("job0.root job1.root -o sum", "must end in .root"),
        ("job0.root job9.root -o sum.root", "no file 'job9.root'"),
    ],
)
def test_invalid_merge_changes_no_file(run_command, job_totals, tmp_path, arguments, message):
    response, _ = job_totals
    hu.save(hu.Response(np.eye(2)), "other.root")
    hu.save(hu.Unfolder(response, "ibu").unfold(DATA), "result.root")
    initial_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}

    assert message in run_command("merge", *arguments.split(), exit_status=2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == initial_contents
