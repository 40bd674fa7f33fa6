"""Text, CSV and NumPy files give their numbers, or an error that names the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from hepunfold.inputs import resolve_object

PROBABILITIES = np.array([[0.8, 0.1], [0.2, 0.7]])
PATH_TEMPLATES = ["{}.csv", "{}.tsv", "{}.txt", "{}.dat", "{}.npy", "arrays.npz:{}"]

pytestmark = pytest.mark.usefixtures("working_directory")


def write_arrays(**arrays):
    np.savez("arrays.npz", **arrays)
    for name, values in arrays.items():
        np.save(f"{name}.npy", values)
        for suffix, delimiter in {"csv": ",", "tsv": "\t", "txt": " ", "dat": "  "}.items():
            np.savetxt(f"{name}.{suffix}", values, delimiter=delimiter, header=name)


@pytest.mark.parametrize("template", PATH_TEMPLATES)
def test_command_line_reads_matrix_data_and_covariance(run_command, read_result, template):
    cov = np.array([[600.0, 50], [50, 900]])
    write_arrays(matrix=PROBABILITIES, data=PROBABILITIES @ [500, 1000], cov=cov)
    matrix_path, data_path, cov_path = map(template.format, ("matrix", "data", "cov"))
    result = read_result(
        run_command(
            f"unfold --response {matrix_path} --probabilities --data {data_path} "
            f"--cov {cov_path} --method invert -o result.json"
        )
    )
    inverse = np.linalg.inv(PROBABILITIES)
    assert_allclose(result["value"], [500, 1000])
    assert_allclose(result["error"], np.sqrt(np.diag(inverse @ cov @ inverse.T)))


@pytest.mark.parametrize("template", PATH_TEMPLATES)
def test_yaml_reads_counts_totals_and_background(run_command, read_result, template):
    write_arrays(matrix=1000 * PROBABILITIES, truth=[1000, 1000], data=[510, 820], qcd=[10, 20])
    matrix, truth, data, qcd = map(template.format, ("matrix", "truth", "data", "qcd"))
    Path("analysis.yaml").write_text(
        f"response: {{migration: '{matrix}', truth: '{truth}'}}\ndata: {data}\n"
        f"background: {{qcd: '{qcd}'}}\nmethod: invert\noutputs: {{json: result.json}}\n"
    )
    assert_allclose(read_result(run_command("run analysis.yaml"))["value"], [500, 1000])


@pytest.mark.parametrize("seed", range(10))
def test_random_arrays_round_trip(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 7, size=rng.integers(1, 3))
    expected = rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30, size=shape)
    write_arrays(values=expected)
    for template in PATH_TEMPLATES:
        assert_array_equal(resolve_object(template.format("values")), expected)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf80,10\r\n20,70\r\n",
        b"80,10\r20,70",
        b"80,10\n  \n20,70",
        b'"80","10"\n"20","70"\n',
        b"# measured, truth\n\n 80 , 1e1\n+20.0,70 # last\n\n",
    ],
)
def test_csv_spellings_give_same_matrix(content):
    Path("matrix.CSV").write_bytes(content)
    assert_array_equal(resolve_object("matrix.CSV"), [[80, 10], [20, 70]])


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("a.csv", b"low,high\n80,10\n20,70\n", "'low'.*header"),
        ("a.csv", b"0,8;0,1\n0,2;0,7\n", "'8;0'.*commas.*decimal points"),
        ("a.txt", b"0,8 0,1\n0,2 0,7\n", "'0,8'.*decimal points"),
        ("a.csv", b'"1,200",10\n20,70\n', "'1,200'.*thousands"),
        ("a.csv", b"80,\n20,70\n", "fill every cell"),
        ("a.tsv", b"80\t\t10\n20\t\t70\n", "fill every cell"),
        ("a.txt", b"80 10\n20\n", "number of columns"),
        ("a.csv", "80,10\n20,70\n".encode("utf-16"), "UTF-8"),
        ("a.csv", b"80,10\n#DIV/0!,5\n20,70\n", "Line 2.*#DIV/0!"),
        ("a.csv", b"# empty\n", "no numbers"),
        ("a.csv", b"80,nan\n20,70\n", "nan"),
        ("a.npy", b"80,10\n20,70\n", "np.save"),
        ("a.npz", b"80,10\n20,70\n", "np.savez"),
    ],
)
def test_malformed_file_is_refused(name, content, pattern):
    Path(name).write_bytes(content)
    with pytest.raises(hu.InputError, match=pattern):
        hu.Response(name)


@pytest.mark.parametrize("bin_count", [2, 5])
@pytest.mark.parametrize(("header", "index"), [(True, True), (True, False), (False, True)])
def test_pandas_labels_are_not_read_as_contents(bin_count, header, index):
    pd.DataFrame(70 * np.eye(bin_count) + 10).to_csv("matrix.csv", header=header, index=index)
    with pytest.raises(hu.InputError, match=r"header|index"):
        hu.Response("matrix.csv")


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("arrays.npz", "arrays.npz:matrix"),
        ("arrays.npz:matrx", "Did you mean 'matrix'"),
        ("matrix.csv:counts", "Remove ':counts'"),
        ("missing.csv", "no file"),
        ("objects.npy", "Object arrays"),
    ],
)
def test_invalid_path_is_refused(path, pattern):
    write_arrays(matrix=PROBABILITIES)
    np.save("objects.npy", np.array([{}], dtype=object))
    with pytest.raises(hu.InputError, match=pattern):
        hu.Response(path)
