"""The effects of importing TensorFlow on the rest of the process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import hepunfold as hu

TIMEOUT_SECONDS = 600
THREADS_SCRIPT = """
import os, threading
from concurrent.futures import ThreadPoolExecutor
import hepunfold as hu

def unfold_counts(counts):
    response = hu.Response([[8000, 2000], [2000, 8000]], truth=[12_500, 12_500])
    return hu.Unfolder(response).unfold(counts).values

with ThreadPoolExecutor(4) as pool:
    futures = [pool.submit(unfold_counts, [60, 90]) for _ in range(4)]
    line_count = 0
    while not all(future.done() for future in futures):
        line_count += 1
        os.write(2, b"progress\\n")
        threading.Event().wait(0.05)
os.write(2, b"end\\n")

from tensorflow import config
print(line_count)
print(config.threading.get_intra_op_parallelism_threads())
print(config.threading.get_inter_op_parallelism_threads())
print(*futures[0].result())
"""
CONFIGURED_SCRIPT = """
import tensorflow as tf

tf.config.threading.set_intra_op_parallelism_threads(3)
tf.constant(1.0) + 1
import hepunfold.neural.backend
print(tf.config.threading.get_intra_op_parallelism_threads())
"""


def run_python(*arguments, **variables):
    process = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        env=os.environ | variables,
    )
    assert process.returncode == 0, process.stderr[-2000:]
    return process


def test_threads_keep_stderr_and_thread_limit_with_pythonpath():
    """The option -S disables .pth files, as an installation on PYTHONPATH does."""
    search_path = os.pathsep.join([str(Path(hu.__file__).parents[1]), *sys.path])

    process = run_python("-S", "-c", THREADS_SCRIPT, PYTHONPATH=search_path, OMP_NUM_THREADS="1,1")

    line_count, intra_op_count, inter_op_count, *values = process.stdout.split()
    assert process.stderr == "progress\n" * int(line_count) + "end\n"
    assert (intra_op_count, inter_op_count) == ("1", "1")
    assert_allclose(np.array(values, float), [62.5, 125], rtol=0.05)


def test_import_keeps_configuration_of_program():
    assert run_python("-c", CONFIGURED_SCRIPT, OMP_NUM_THREADS="1").stdout.split() == ["3"]
