# %% [markdown]
# # How do I migrate a RooUnfold script?
#
# First change its import, and check that it reproduces the approved results. Then adopt the native
# interface step by step. This example uses `hist`; with PyROOT histograms the calls are the
# same, and the results are ROOT objects.

# %%
import hist
import numpy as np

import hepunfold as hu
from hepunfold.roounfold import RooUnfoldBayes, RooUnfoldResponse  # was: from ROOT import ...

rng = np.random.default_rng(0)
axis = hist.axis.Regular(12, -6, 6)


def simulate_detector(values):
    """Return the shifted and smeared values, with NaN for misses."""
    is_measured = rng.random(values.size) < 0.6 + 0.03 * values
    return np.where(is_measured, rng.normal(values - 0.5, 0.6), np.nan)


simulated, true_values = rng.normal(0.3, 2.8, 100_000), rng.normal(0.0, 2.6, 20_000)
reconstructed = simulate_detector(simulated)
data = hist.Hist(axis).fill(simulate_detector(true_values))
truth = hist.Hist(axis).fill(true_values)

# %% [markdown]
# ## The script, unchanged

# %%
response = RooUnfoldResponse(12, -6.0, 6.0)
for measured, generated in zip(reconstructed, simulated, strict=True):
    if np.isnan(measured):
        response.Miss(generated)
    elif abs(generated) < 6:
        response.Fill(measured, generated)
    else:
        response.Fake(measured)

unfolding = RooUnfoldBayes(response, data, 4, handleFakes=True)
unfolding.PrintTable(truth)

# %% [markdown]
# ## The same numbers from the native interface
#
# One call fills the response, and identifies the misses and the fakes. Three options select
# RooUnfold's variances and its treatment of fakes. Like it, they omit the simulation's statistical
# uncertainty and the regularization bias.

# %%
native_response = hu.Response.empty(axis, axis).fill(reconstructed, simulated)
roounfold_options = {"roounfold_bins": True, "fake_model": "bin", "response_errors": None}
unfolder = hu.Unfolder(native_response, "ibu", iterations=4, **roounfold_options)
reproduced = unfolder.unfold(data)
np.testing.assert_allclose(reproduced.values, unfolding.Vunfold())
np.testing.assert_allclose(reproduced.cov, unfolding.Eunfold())

# %% [markdown]
# ## What the defaults add
#
# Without those options the errors include the simulation's statistical uncertainty and the
# regularization bias, and fakes are a known fraction of each measured bin. A prediction multiplied
# by the smearing matrix can be compared without that bias.

# %%
result = hu.Unfolder(native_response, "ibu", iterations=4).unfold(data)
print("Ratio of the errors to RooUnfold's:", (result.errors / unfolding.EunfoldV()).round(2))
chi2 = result.chi2(truth, smear=True)
print(f"Against the smeared truth: chi2 = {chi2:.1f} for {chi2.ndf} bins")
