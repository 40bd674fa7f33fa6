# %% [markdown]
# # Why is my steeply falling spectrum biased, and how do I correct it?
#
# A response matrix assumes that the data have the simulated shape inside each truth bin, and beyond
# the range. Here the simulation falls as pT^-5 and the data as pT^-5.5. The detector is the same.

# %%
import hist
import numpy as np

import hepunfold as hu

rng = np.random.default_rng(0)
axis = hist.axis.Variable(np.geomspace(100, 1000, 11), label="Jet $p_T$ [GeV]")


def generate_jets(count, power):
    """Return the measured and the true pT, and weights that make the spectrum fall as pT^-power."""
    true_pt = np.exp(rng.uniform(np.log(50), np.log(1800), count))
    measured_pt = rng.normal(true_pt, true_pt * np.sqrt(0.05**2 + 1 / true_pt))
    return measured_pt, true_pt, (true_pt / 100) ** (1 - power)


measured_pt, true_pt, weights = generate_jets(4_000_000, power=5)
migration = hist.Hist(axis, axis, storage="weight").fill(measured_pt, true_pt, weight=weights)
response = hu.Response(migration)

measured_pt, true_pt, weights = generate_jets(2_000_000, power=5.5)
data, truth = (
    hist.Hist(axis, storage="weight").fill(pt, weight=weights) for pt in (measured_pt, true_pt)
)

# %% [markdown]
# IBU is biased by several percent, and so is every method that uses the matrix as it is. More
# iterations do not help. The likelihood methods reweight the inside of the bins by default, and
# need nothing but the two-dimensional histogram for that.

# %%
ibu = hu.Unfolder(response, "ibu", iterations=20).unfold(data)
corrected = hu.Unfolder(response, "fbu").unfold(data)
for name, result in {"IBU": ibu, "corrected": corrected}.items():
    print(f"{name:>9}: bias in percent", (100 * (result.values / truth.values() - 1)).round(1))
print(corrected)
hu.plot.spectrum(corrected, {"Truth": truth, "IBU, not corrected": ibu}, label="Corrected").save(
    "shape_inside_bins.png"
)

# %% [markdown]
# A classical method keeps its values, and its errors cover the correction as the source `"shape"`.
# With `shape_correction=True` it applies the correction instead, and that source becomes small.

# %%
corrected_ibu = hu.Unfolder(response, "ibu", iterations=20, shape_correction=True).unfold(data)
for result in ibu, corrected_ibu:
    print((100 * np.sqrt(np.diag(result.uncertainties["shape"])) / result.values).round(2))

# %% [markdown]
# For a closure test, fold with the unfolder. `Response.fold` multiplies by the matrix, which
# describes a spectrum with a step at every bin edge.

# %%
unfolder = hu.Unfolder(response, "profile")
print((unfolder.unfold(unfolder.fold(truth)).values / truth.values()).round(6))
