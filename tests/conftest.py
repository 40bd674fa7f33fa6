import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.fixtures"]

# The tests run in several processes, so multithreaded BLAS would oversubscribe the cores.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")


@pytest.fixture(scope="session")
def find_external_file():
    """Return a function that locates a third-party file by name, or skips the test."""
    data_directory = os.environ.get("HEPUNFOLD_EXTERNAL_DATA")
    if not data_directory:
        pytest.skip("HEPUNFOLD_EXTERNAL_DATA is not set")

    def find_file(name):
        paths = sorted(Path(data_directory).rglob(name))
        if not paths:
            pytest.skip(f"{name} is not under {data_directory}")
        return paths[0].resolve()

    return find_file
