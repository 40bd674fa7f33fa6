# %% [markdown]
# # How do I unfold a jet spectrum with coffea?
#
# A `Response` and a `Spectrum` are coffea accumulators. One processor fills the first from
# simulation, with its systematic variations, and the second from data. This needs `coffea`.
#
# First, two toy files with NanoAOD's branch names. The "data" have a harder spectrum than the
# simulation, and 20% of the simulated weights are negative.

# %%
import awkward as ak
import hist
import numpy as np
import uproot
from coffea import processor
from coffea.nanoevents import BaseSchema

import hepunfold as hu


def write_events(path, event_count, pt_scale, negative_fraction, seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(3, event_count)
    # The jets of one event share its energy scale, which correlates the bins of their spectrum.
    event_scale = np.repeat(rng.gamma(4, pt_scale / 4, event_count), counts)
    gen_pt = ak.unflatten(15 + rng.exponential(event_scale), counts)
    reco_pt = gen_pt * ak.unflatten(rng.normal(1, 0.12, counts.sum()), counts)
    is_reconstructed = ak.unflatten(rng.random(counts.sum()) < 0.9, counts)
    jets = ak.zip({"pt": reco_pt, "genJetIdx": ak.local_index(gen_pt)})[is_reconstructed]
    pileup_counts = rng.poisson(0.3, event_count)
    pileup = ak.zip({"pt": 15 + rng.exponential(15, pileup_counts.sum()), "genJetIdx": -1})
    branches = {
        "Jet": ak.concatenate([jets, ak.unflatten(pileup, pileup_counts)], axis=1),
        "GenJet": ak.zip({"pt": gen_pt}),
        "genWeight": np.where(rng.random(event_count) < negative_fraction, -1.0, 1.0),
    }
    with uproot.recreate(path) as file:
        file.mktree("Events", branches)
    return ak.flatten(gen_pt).to_numpy()


write_events("simulation.root", 200_000, pt_scale=50, negative_fraction=0.2, seed=1)
true_pt = write_events("data.root", 20_000, pt_scale=55, negative_fraction=0, seed=2)

# %% [markdown]
# `match` pairs each jet with its generated jet. Unmatched jets become fakes, and unmatched
# generated jets become misses. The event's weight applies to each of its jets.
#
# With `NanoAODSchema` the same arrays are `events.Jet.pt`, `events.Jet.genJetIdx` and so on.

# %%
EDGES = [30, 45, 65, 90, 130, 190, 280, 500]
MEASURED = hist.axis.Variable(EDGES, name="pt_reco")
TRUTH = hist.axis.Variable(EDGES, name="pt", label="Jet $p_T$ [GeV]")


class JetSpectrum(processor.ProcessorABC):
    def process(self, events):
        if events.metadata["dataset"] == "data":
            return {"data": hu.Spectrum(MEASURED).fill(events.Jet_pt)}
        response = hu.Response.empty(MEASURED, TRUTH)
        for variation, scale in {None: 1, "jesUp": 1.01, "jesDown": 0.99}.items():
            response.fill(
                scale * events.Jet_pt,
                events.GenJet_pt,
                weight=events.genWeight,
                match=events.Jet_genJetIdx,
                variation=variation,
            )
        return {"response": response}


# %% [markdown]
# `FuturesExecutor` and `DaskExecutor` give the same sums.

# %%
files = {name: {"files": {f"{name}.root": "Events"}} for name in ("simulation", "data")}
runner = processor.Runner(
    processor.IterativeExecutor(status=False), schema=BaseSchema, chunksize=50_000
)
output = runner(files, processor_instance=JetSpectrum())
response, data = output["response"], output["data"]
hu.save(response, "response.root")

# %% [markdown]
# The unfolder takes the covariance from the spectrum, and combines `jesUp` and `jesDown` into one
# systematic. The result should agree with the truth from which the "data" were generated.

# %%
result = hu.Unfolder(response, "invert").unfold(data)
truth = np.histogram(true_pt, EDGES)
print(result)
print("Sources of uncertainty:", list(result.uncertainties))
print(f"Agreement with the truth: p = {result.chi2(truth).p_value:.2f}")

# %% [markdown]
# Last, the differential cross section, for 36 inverse picobarns known to 2%.

# %%
cross_section = result.cross_section(36, 0.02).density()
predictions = {"Truth": truth[0] / 36}
hu.plot.spectrum(cross_section, predictions, ylabel="d$\\sigma$/d$p_T$ [pb/GeV]").save("jets.png")

# %% [markdown]
# A selection this simple needs no processor: `fill_from` reads the trees itself.

# %%
tree_response = hu.Response.empty(MEASURED, TRUTH).fill_from(
    "simulation.root:Events",
    measured="Jet_pt",
    truth="GenJet_pt",
    weight="genWeight",
    match="Jet_genJetIdx",
    variations={"jesUp": {"measured": "1.01 * Jet_pt"}, "jesDown": {"measured": "0.99 * Jet_pt"}},
)
assert tree_response == response
