# %% [markdown]
# # Which reweighter makes Pythia look like Herwig?
#
# We reweight six measured jet observables at once, with `Reweighter` and with hep_ml's
# `GBReweighter`, and test both with a classifier on independent events. The comparison needs
# `pip install hep_ml`, and is skipped without it.

# %%
from importlib.util import find_spec
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import uproot

import hepunfold as hu
from hepunfold import ratios

NAMES = ["pt", "mass", "width", "mult", "tau21", "zg"]


def read_samples(file_name):
    """Return the training and the test events."""
    jets = uproot.open(Path(__file__).parent / "data" / file_name)["jets"].arrays(library="np")
    events = np.column_stack([jets[f"reco_{n}"] for n in NAMES])[jets["reco_pass"]]
    return events[:40_000], events[40_000:100_000]


original, test_original = read_samples("pythia.root")
target, test_target = read_samples("herwig.root")

# %%
reweighter = ratios.Reweighter().fit(original, target)
weights = {"No weights": np.ones(len(test_original))}
weights["Reweighter"] = reweighter.predict_weights(test_original)
if find_spec("hep_ml"):
    from hep_ml.reweight import GBReweighter

    gb_reweighter = GBReweighter(120, 0.1, 4, 300, gb_args={"subsample": 0.4, "random_state": 0})
    weights["GBReweighter"] = gb_reweighter.fit(original, target).predict_weights(test_original)

# %% [markdown]
# ## Projections
#
# Agreement in the projections is necessary, but does not test the correlations.

# %%
figure, axes = plt.subplots(2, 3, figsize=(11, 6), layout="constrained", sharey=True)
for index, (ax, name) in enumerate(zip(axes.flat, NAMES, strict=True)):
    original_values, target_values = test_original[:, index], test_target[:, index]
    edges = np.unique(np.quantile(target_values, np.linspace(0, 0.99, 13)))
    expected = np.histogram(target_values, edges)[0] / len(target_values)
    for label, weight in weights.items():
        fractions = np.histogram(original_values, edges, weights=weight / weight.sum())[0]
        ax.stairs(fractions / expected, edges, baseline=None, label=label)
    ax.axhline(1, color="0.5", linewidth=0.8)
    ax.set(xlabel=name, ylabel="Pythia / Herwig")
axes[0, 0].legend(frameon=False)
figure.savefig("projections.png")

# %% [markdown]
# ## Classifier two-sample test
#
# A new classifier is trained to separate the weighted sample from the target. With exact weights,
# the area under its ROC curve is 0.5. Any weights reduce the effective sample size.

# %%
curves = {
    label: ratios.adversary_roc(test_original, test_target, w) for label, w in weights.items()
}
for label, curve in curves.items():
    relative_ess = ratios.effective_sample_size(weights[label]) / len(test_original)
    print(f"{label:13} AUC {curve.auc:.3f} +- {curve.error:.3f}, relative ESS {relative_ess:.2f}")
hu.plot.ratios.roc(curves).save("adversary.png")
