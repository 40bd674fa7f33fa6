# %% [markdown]
# # How do I unfold inputs that were made for TRExFitter?
#
# Such a file has a directory for the nominal histograms and one for each variation. Fakes are
# specified as an acceptance, and only the nominal directory has the data and the acceptance. First
# we write a toy file in that layout.

# %%
import shutil
import subprocess
import sys
from pathlib import Path

import hist
import numpy as np
import uproot

import hepunfold as hu

EDGES = [500, 550, 600, 660, 730, 820, 950, 1200]
MC_WEIGHT = 0.1  # the simulation has ten times the luminosity of the data
rng = np.random.default_rng(1)
reco_axis = hist.axis.Variable(EDGES, label="Reco level $p_T$ [GeV]")
truth_axis = hist.axis.Variable(EDGES, label="Particle level $p_T$ [GeV]")


def fill_histogram(axes, *columns, weight=MC_WEIGHT):
    return hist.Hist(*axes, storage=hist.storage.Weight()).fill(*columns, weight=weight)


def generate_events(count):
    """Return the true pT, and the random numbers that all detector variations share."""
    return 450 + rng.exponential(130, count), rng.normal(size=count), rng.random(count)


def simulate_detector(events, efficiency=0.3, resolution=0.04):
    """Return the measured and the true pT of the selected events."""
    true_pt, normal_draws, uniform_draws = events
    is_selected = uniform_draws < efficiency
    return (true_pt * (1 + resolution * normal_draws))[is_selected], true_pt[is_selected]


events = generate_events(800_000)
signal_truth = fill_histogram([truth_axis], events[0])
multijet = fill_histogram([reco_axis], 500 + rng.exponential(90, 30_000))
variations = {
    "nominal": {},
    "bTagSF_B_eigen0_1up": {"efficiency": 0.306},
    "bTagSF_B_eigen0_1down": {"efficiency": 0.295},
    "PS": {"efficiency": 0.29, "resolution": 0.044},
}
with uproot.recreate("inputs.root") as file:
    for name, detector_options in variations.items():
        measured, truth = simulate_detector(events, **detector_options)
        is_fiducial = (truth >= EDGES[0]) & (truth < EDGES[-1])
        matrix = fill_histogram([reco_axis, truth_axis], measured[is_fiducial], truth[is_fiducial])
        file[f"{name}/leadingTop_pt_migration"] = matrix
        file[f"{name}/leadingTop_pt_signal_truth"] = signal_truth
        file[f"{name}/leadingTop_pt_bkg_Multijet"] = multijet
        if name == "nominal":
            acceptance = matrix.values().sum(1) / fill_histogram([reco_axis], measured).values()
            file["nominal/acceptance"] = acceptance, reco_axis.edges
    observed_signal, _ = simulate_detector(generate_events(80_000))
    observed = np.append(observed_signal, 500 + rng.exponential(90, 3_000))
    file["nominal/leadingTop_pt_data"] = fill_histogram([reco_axis], observed, weight=1.0)

# %% [markdown]
# `trexfitter.yaml` reads `inputs.root` from the same directory. One wildcard pattern matches every
# variation. To use your own file, change the file name and the keys.

# %%
config_path = Path(shutil.copy(Path(__file__).parent / "trexfitter.yaml", "analysis.yaml"))
print(config_path.read_text())
subprocess.run([sys.executable, "-m", "hepunfold", "run", config_path], check=True)

# %% [markdown]
# The first method gives the main result, here a differential cross section. The others are in
# directories of the same file.

# %%
result = hu.load("top_pt/unfolded.root")
for name, cov in result.uncertainties.items():
    print(f"{name:>18}", (100 * np.sqrt(np.diag(cov)) / result.values).round(1), "%")
print("IBU / fit:", (hu.load("top_pt/unfolded.root:ibu").values / result.values).round(3))
