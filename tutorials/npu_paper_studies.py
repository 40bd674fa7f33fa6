# %% [markdown]
# # Are the pulls of NPU right at any resolution, and does it agree with FBU for jets?
#
# Two studies in the manner of the paper "Neural Posterior Unfolding", with other samples and bins.
# `two_bins.py` and `neural_posterior.py` have its other examples.
#
# ## Pulls against the resolution
#
# A standard normal spectrum is smeared by a Gaussian. If a method's errors are right, its pulls
# (value - truth) / error in pseudo-experiments have a mean of 0 and a width of 1.

# %%
from pathlib import Path

import hist
import matplotlib.pyplot as plt
import numpy as np

import hepunfold as hu

EDGES = np.linspace(-2.5, 2.5, 9)
RESOLUTIONS = 0.2, 0.35, 0.5, 0.65  # the bins are 0.625 wide
METHODS = "npu", "fbu"
SIMULATION_FACTOR = 10  # the size of the simulation relative to the data
TOY_COUNT = 80

rng = np.random.default_rng(1)
true_values = rng.normal(size=500_000)
pulls = {method: [] for method in METHODS}
for resolution in RESOLUTIONS:
    measured_values = rng.normal(true_values, resolution)
    response = hu.Response.empty(EDGES, EDGES).fill(measured_values, true_values)
    # The truth is tilted by up to 20%, so that no method gains from the simulated shape.
    truth = response.truth.values() / SIMULATION_FACTOR * np.linspace(0.8, 1.2, len(EDGES) - 1)
    # Only the data fluctuate, and they are folded with the binned response.
    options = {"response_errors": None, "shape_correction": False}
    toys = rng.poisson(hu.Unfolder(response, "ibu", **options).fold(truth), (TOY_COUNT, len(truth)))
    for seed, method in enumerate(METHODS):
        batch = hu.Unfolder(response, method, samples=1000, seed=seed, **options).unfold_many(toys)
        pulls[method].append((batch.values - truth) / batch.errors)

# %%
figure, (mean_axes, width_axes) = plt.subplots(2, sharex=True, layout="constrained")
for index, method in enumerate(METHODS):
    method_pulls = np.array(pulls[method])  # [resolution, toy, bin]
    # The pulls of one toy are correlated, so each statistic's error comes from the toys.
    toy_means = method_pulls.mean(axis=2)
    toy_squares = (method_pulls**2).mean(axis=2)
    means, widths = toy_means.mean(axis=1), np.sqrt(toy_squares.mean(axis=1))
    positions = np.array(RESOLUTIONS) + 0.012 * (index - 0.5)
    style = {"fmt": "os"[index], "label": method.upper()}
    mean_axes.errorbar(positions, means, toy_means.std(axis=1) / TOY_COUNT**0.5, **style)
    width_errors = toy_squares.std(axis=1) / TOY_COUNT**0.5 / (2 * widths)
    width_axes.errorbar(positions, widths, width_errors, **style)
    print(f"{method}: mean pull {means.round(2)}, RMS pull {widths.round(2)}")
mean_axes.axhline(0, color="0.5", linewidth=1)
width_axes.axhline(1, color="0.5", linewidth=1)
mean_axes.set(ylabel="Mean pull")
width_axes.set(xlabel="Resolution", ylabel="RMS pull")
mean_axes.legend(ncols=2)
figure.savefig("pulls.png")

# %% [markdown]
# The pulls have a width of 1 while the bins are wider than the resolution. Beyond that, the errors
# of the outer bins approach their contents. The prior and the bound at zero then keep the
# posterior mean near a smooth truth, so the pulls are narrower: the errors are conservative.
#
# ## NPU over FBU for jet observables
#
# Pythia is the simulation and Herwig the data. Both methods sample the same posterior, NPU with
# the flow and FBU without it, so the outlines of FBU should trace the regions of NPU.

# %%
OBSERVABLES = {
    "width": ("Jet width", [0, 0.015, 0.025, 0.04, 0.06, 0.08, 0.105, 0.13, 0.16, 0.4]),
    "mult": ("Constituent multiplicity", [0, 10, 14, 18, 22, 27, 33, 40, 50, 60, 200]),
    "mass": ("Jet mass [GeV]", [0, 8, 12, 16, 20, 25, 31, 38, 48, 60, 500]),
    "tau21": (r"$\tau_{21}$", [0, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 2]),
}
data_directory = Path(__file__).parent / "data"


def fill_response(generator, name, axis):
    return hu.Response.empty(axis, axis).fill_from(
        data_directory / f"{generator}.root",
        measured=f"reco_{name}",
        truth=f"gen_{name}",
        measured_cut="reco_pass",
        truth_cut="gen_pass",
    )


for name, (label, edges) in OBSERVABLES.items():
    axis = hist.axis.Variable(edges, name=name, label=label)
    pythia, herwig = (fill_response(generator, name, axis) for generator in ("pythia", "herwig"))
    npu = hu.Unfolder(pythia, "npu", seed=1).unfold(herwig.measured)
    fbu = hu.Unfolder(pythia, "fbu", seed=2).unfold(herwig.measured)
    drawn = hu.plot.corner(
        npu, bins=range(4), label="NPU", compare={"FBU": fbu}, truth=herwig.truth
    )
    drawn.save(f"corner_{name}.png")
    mean_difference = np.abs((npu.values - fbu.values) / fbu.errors).max()
    width_difference = np.abs(npu.errors / fbu.errors - 1).max()
    print(f"{name}: means within {mean_difference:.2f} sigma, errors within {width_difference:.1%}")
    print("  NPU / Herwig's truth:", (npu.values / herwig.truth.values()).round(2))

# %% [markdown]
# The first bins of the multiplicity are narrower than the resolution, so their posterior is far
# from Gaussian. Even there, the methods agree with each other better than with Herwig's truth. The
# detector responds differently to the jets of the two generators, which no unfolding of one
# observable can know. A measurement covers that with a systematic from a second simulation.
