import pytest
from scipy import sparse

import hepunfold as hu
from hepunfold import memory


def test_dense_copy_above_the_limit_is_refused(monkeypatch):
    monkeypatch.setenv(memory.LIMIT_VARIABLE, "3")
    response = hu.Response(10 * sparse.eye_array(20_000))
    with pytest.raises(hu.InputError, match=r"20,000 by 20,000 bins needs about 3\.20 GB"):
        _ = response.matrix
    assert response.sparse_matrix.nnz == 20_000


@pytest.mark.parametrize("text", ["8GB", "0", "nan"])
def test_invalid_limit_raises_input_error(monkeypatch, text):
    monkeypatch.setenv(memory.LIMIT_VARIABLE, text)
    with pytest.raises(hu.InputError, match="positive number of GB"):
        memory.get_memory_limit()


def test_system_limit_admits_a_small_job_and_refuses_a_petabyte(monkeypatch):
    monkeypatch.delenv(memory.LIMIT_VARIABLE, raising=False)
    memory.check_memory(2 * memory.MIN_CHECKED_BYTES, "The job", "Use fewer bins.")
    with pytest.raises(hu.InputError, match=r"The job needs .* Use fewer bins"):
        memory.check_memory(1e15, "The job", "Use fewer bins.")


def test_variation_is_refused_when_no_memory_is_left(monkeypatch):
    counts = 10 * sparse.eye_array(30_000)
    response = hu.Response(counts)
    monkeypatch.setenv(memory.LIMIT_VARIABLE, "0.001")
    with pytest.raises(hu.InputError, match=r"30,000 filled cells .* fewer variations"):
        hu.Unfolder(response, "ibu", systematics=[hu.Systematic("scale", response=counts)])
