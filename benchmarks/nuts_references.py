"""Write the tests' reference posteriors, from long NUTS or Metropolis runs.

Run as `python -m benchmarks.nuts_references [case_prior ...]`, which by default renews all. Only
the shapes and the scales of the gamma prior come from hepunfold.
"""

import sys

import numpy as np
from numpyro.diagnostics import effective_sample_size

from benchmarks import metropolis
from benchmarks.nuts import compile_sampler
from tests.cases.posterior import DATA_DIRECTORY, GENERATED_CASES, STORED_CASES, load_case

MIN_ESS = 5000  # in every bin; gives means to 0.014 sigma
MAX_CHAIN_COUNT = 8  # bounds the run time
# The files of `STORED_CASES` have the other references.
KEYS = [
    *(f"{name}_gamma" for name in [*STORED_CASES, *GENERATED_CASES] if name != "degenerate"),
    *(f"{name}_wide" for name in ["two_bin", "gauss10", "grid100", "systematics12"]),
    "systematics12_flat",
]


def compute_moments(name, prior):
    case, shapes, scales = load_case(name), 1.0, np.inf
    if prior == "gamma":
        shapes, scales = case.compute_gamma_prior()
    elif prior == "wide":
        scales = case.compute_wide_prior_means()
    if name.startswith("ill40"):
        return metropolis.compute_moments(case, shapes, scales)
    sample_truth = compile_sampler(case, shapes, scales, draw_count=20_000)
    chains, ess = [], 0
    while ess < MIN_ESS and len(chains) < MAX_CHAIN_COUNT:
        chains.append(sample_truth(case.measured, seed=len(chains)))
        ess = effective_sample_size(np.array(chains)).min()
    return (np.mean(chains, (0, 1)), np.std(chains, (0, 1))), ess


if __name__ == "__main__":
    path = DATA_DIRECTORY / "nuts.npz"
    moments_by_key = dict(np.load(path))
    for key in sys.argv[1:] or KEYS:
        moments_by_key[key], ess = compute_moments(*key.rsplit("_", 1))
        print(f"{key}: {ess:.0f} effective samples", flush=True)
        np.savez(path, **moments_by_key)
