# %% [markdown]
# # Six observables at once, without bins
#
# Herwig is the pseudo-data and Pythia the simulation. OmniFold unfolds six jet observables
# together. NPU and IBU then unfold each alone, in bins, and all are compared with Herwig's truth.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import uproot

import hepunfold as hu

EDGES = {
    "pt": [150, 200, 230, 270, 330, 450, 3000],
    "mass": [0, 10, 15, 20, 27, 36, 50, 500],
    "width": [0, 0.015, 0.025, 0.04, 0.06, 0.08, 0.12, 0.4],
    "mult": [0, 12, 18, 25, 33, 43, 200],
    "tau21": [0, 0.35, 0.5, 0.65, 0.8, 2],
    "zg": [0, 0.15, 0.22, 0.3, 0.4, 0.51],
}


def read_jets(file_name, event_count):
    """Return both levels, with NaN where a jet fails the selection: a miss or a fake."""
    jets = uproot.open(Path(__file__).parent / "data" / file_name)["jets"].arrays(
        library="np", entry_stop=event_count
    )
    return [
        {n: np.where(jets[f"{level}_pass"], jets[f"{level}_{n}"], np.nan) for n in EDGES}
        for level in ("reco", "gen")
    ]


measured, truth = read_jets("pythia.root", 50_000)
data, data_truth = read_jets("herwig.root", 30_000)
data = {name: column[~np.isnan(column)] for name, column in data.items()}

# %% [markdown]
# The result is a weight for each simulated event. Bins are chosen afterwards.

# %%
unfolded = hu.OmniFold(measured, truth, bootstraps=8).unfold(data)
print(unfolded)
print(unfolded.result(EDGES["width"], "width"))

# %%
figure, axes = plt.subplots(2, 3, figsize=(11, 6), layout="constrained", sharey=True)
for ax, (name, edges) in zip(axes.flat, EDGES.items(), strict=True):
    response = hu.Response.empty(edges, edges).fill(measured[name], truth[name])
    counts = np.histogram(data[name], edges)
    expected, _ = np.histogram(data_truth[name], edges)
    results = {
        "OmniFold": unfolded.result(edges, name),
        "NPU": hu.Unfolder(response).unfold(counts),
        "IBU": hu.Unfolder(response, "ibu").unfold(counts),
    }
    for index, (label, result) in enumerate(results.items()):
        x_positions = np.arange(len(expected)) + 0.3 + 0.2 * index
        ratio = result.values / expected
        ax.errorbar(
            x_positions, ratio, result.errors / expected, fmt="os^"[index], ms=3, label=label
        )
        print(f"{name:6} {label:9} differs from the truth by {np.std(ratio):.1%}")
    prior = response.truth.values()
    ax.stairs(
        prior / prior.sum() * expected.sum() / expected, baseline=None, color="0.6", label="Pythia"
    )
    ax.axhline(1, color="k", linewidth=0.8)
    ax.set_xticks(range(len(edges)), [f"{edge:g}" for edge in edges], fontsize=8)
    ax.set(xlabel=name, ylabel="Ratio to Herwig's truth", ylim=(0.6, 1.4))
axes[0, 0].legend(frameon=False, ncols=2)
figure.savefig("six_observables.png")

# %% [markdown]
# The error bars cover the statistics and the regularization. The remaining differences come from
# the two generators' different responses, which a measurement covers with a model uncertainty.
#
# ## Use in a binned unfolding
#
# The weights describe the data in six dimensions. Filled into a response, they give a binned
# unfolding its non-closure, or a systematic variation.

# %%
edges = EDGES["width"]
response = hu.Response.empty(edges, edges).fill(measured["width"], truth["width"])
reweighted = unfolded.response(response, "width", "width")
counts = np.histogram(data["width"], edges)
print(hu.studies.non_closure(hu.Unfolder(response, "ibu"), counts, reweighted=reweighted))
model_systematic = hu.Systematic("model", response=reweighted)
print(hu.Unfolder(response, "ibu", systematics=[model_systematic]).unfold(counts))
