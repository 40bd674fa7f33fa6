"""The profile fit of a `BandedProblem` by rabbit (https://github.com/WMass/rabbit).

``python -m benchmarks.rabbit_reference`` regenerates ``tests/data/rabbit.json``.
"""

import json
import runpy
import sys
import tempfile
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import hist
import numpy as np
from scipy import sparse

from benchmarks.harness import REPOSITORY
from tests.cases.large import BandedProblem

STORED_PROBLEM = BandedProblem(100, 40, 30)
# In one batch, rabbit's Hessian of 900 parameters exceeds TensorFlow's limit for a constant.
HESSIAN_BATCH_SIZE = 64


def fit_with_rabbit(problem, has_simulation_statistics=True):
    """Return the values and errors of the truth bins, from rabbit's input writer and command."""
    from rabbit import io_tools

    names = [f"truth{index}" for index in range(problem.truth_count)]
    with tempfile.TemporaryDirectory() as directory:
        write_input_tensor(problem, names, directory)
        sys.argv = ["rabbit_fit", f"{directory}/rabbit_input.hdf5", "-o", directory, "-t", "0"]
        sys.argv += ["--unblind", *["--noBinByBinStat"] * (not has_simulation_statistics)]
        sys.argv += ["--hvpBatch", str(HESSIAN_BATCH_SIZE)]
        runpy.run_path(find_spec("bin.rabbit_fit").origin, run_name="__main__")
        parameters = io_tools.get_fitresult(f"{directory}/fitresults.hdf5")["parms"].get()
    indices = parameters.axes[0].index(names)
    roots, variances = parameters.values()[indices], parameters.variances()[indices]
    # Each parameter is the square root of a signal strength.
    units = problem.truth_counts / problem.simulation_factor
    return units * roots**2, units * 2 * np.abs(roots) * np.sqrt(variances)


def write_input_tensor(problem, process_names, directory):
    """Write one process for each truth bin, with rabbit's fastest path for sparse variations."""
    from rabbit.tensorwriter import TensorWriter
    from wums.sparse_hist import SparseHist

    axes = [
        hist.axis.Integer(0, count, name=name, flow=False)
        for name, count in (("bin", problem.measured_count), ("index", problem.systematic_count))
    ]
    scale = 1 / problem.simulation_factor
    changes = sparse.hstack(
        [
            (problem.build_variation(index)[1] - problem.counts).tocsc()
            for index in range(problem.systematic_count)
        ]
    )
    writer = TensorWriter(sparse=True)
    writer.add_channel(axes[:1], "ch0")
    writer.add_data(problem.draw_data().astype(float))
    for index, name in enumerate(process_names):
        counts = problem.counts[:, [index]]
        nominal = SparseHist(scale * counts, axes[:1])
        variances = scale**2 * counts.toarray().ravel()
        writer.add_process(nominal, name, signal=True, variances=variances)
        process_changes = SparseHist(scale * changes[:, index :: problem.truth_count], axes)
        writer.add_systematic(process_changes, "systematic", name, "ch0", as_difference=True)
    writer.write(directory)


def store_reference():
    record = {"problem": asdict(STORED_PROBLEM)}
    for key, has_statistics in ("default", True), ("noBinByBinStat", False):
        values, errors = fit_with_rabbit(STORED_PROBLEM, has_statistics)
        record[key] = {"values": values.round(3).tolist(), "errors": errors.round(3).tolist()}
    Path(REPOSITORY, "tests", "data", "rabbit.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    store_reference()
