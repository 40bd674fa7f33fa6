# %% [markdown]
# # What does the full posterior give me?
#
# We unfold the width of jets, with Pythia as the simulation and Herwig as the data. Then we ask
# the posterior a question that values and errors cannot answer, and unfold bootstraps of the data.

# %%
from pathlib import Path

import hist
import numpy as np

import hepunfold as hu

data_directory = Path(__file__).parent / "data"
edges = [0, 0.015, 0.025, 0.04, 0.06, 0.08, 0.105, 0.13, 0.16, 0.25]
axis = hist.axis.Variable(edges, name="width", label="Jet width")

response = hu.Response.empty(axis, axis).fill_from(
    data_directory / "pythia.root",
    measured="reco_width",
    truth="gen_width",
    measured_cut="reco_pass",
    truth_cut="gen_pass",
)
data = hu.Spectrum(axis).fill_from(
    data_directory / "herwig.root", values="reco_width", cut="reco_pass"
)
truth = hu.Spectrum(axis).fill_from(
    data_directory / "herwig.root", values="gen_width", cut="gen_pass"
)

# %% [markdown]
# The flow is pretrained. The result differs from Herwig's truth by a few percent, as the two
# generators also differ within each bin: a measurement covers that with a model systematic.

# %%
unfolder = hu.Unfolder(response, samples=4000)
result = unfolder.unfold(data.hist)
print(result)
hu.plot.spectrum(result, {"Herwig": truth.hist}).save("spectrum.png")

# %% [markdown]
# Any function of the spectrum has its own posterior: apply it to each sample.

# %%
wide_fraction = result.samples[:, -2:].sum(axis=1) / result.samples.sum(axis=1)
lower, median, upper = np.quantile(wide_fraction, [0.16, 0.5, 0.84])
print(f"Jets wider than 0.13: {median:.4f} +{upper - median:.4f} -{median - lower:.4f}")

# %% [markdown]
# The standard deviation of the unfolded bootstraps is the uncertainty from the data.

# %%
bootstraps = np.random.default_rng(1).poisson(data.values, (200, len(axis)))
bootstrap_std = unfolder.unfold_many(bootstraps).values.std(axis=0)
print(np.round(bootstrap_std / np.sqrt(np.diag(result.uncertainties["data"])), 2))
