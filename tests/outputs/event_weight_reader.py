"""The computation that docs/omnifold.md describes for a reader of the tree of event weights."""

import numpy as np
from numpy.testing import assert_allclose


def assert_reproduces_result(fill_histogram, sources, result):
    """`fill_histogram` returns the bin contents for the name of a weight branch."""
    values = fill_histogram("weight")
    assert_allclose(values, result.values, rtol=1e-6)
    assert set(sources) == set(result.uncertainties)
    total_variances = 0
    for name, source in sources.items():
        spectra = np.array([fill_histogram(branch) for branch in source["branches"]])
        shifts = spectra - (spectra.mean(0) if source["is_centered"] else values)
        cov, expected = source["factor"] * shifts.T @ shifts, result.uncertainties[name]
        if source["is_envelope"]:
            cov, expected = np.diag(np.square(shifts).max(0)), np.diag(np.diag(expected))
        # The tree omits modes of the regularization below this fraction of a Poisson variance.
        atol = (1e-3 if name == "regularization" else 1e-6) * values.max()
        assert_allclose(cov, expected, rtol=1e-4, atol=atol, err_msg=name)
        total_variances += np.diag(cov)
    assert_allclose(np.sqrt(total_variances), result.errors, rtol=1e-3)
