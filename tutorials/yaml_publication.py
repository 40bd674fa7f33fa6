# %% [markdown]
# # How do I get from trees to a publication?
#
# `publication.yaml` measures a double-differential jet cross section in two run periods. A control
# region determines the rate of a top-quark background. The systematics include an envelope of
# scales, PDF replicas and a second generator.
#
# The first cells write the ntuples that an analysis would already have. The jets are those of
# `data/`. The background, the theory weights and the run periods are toy models.

# %%
import subprocess
import sys
from pathlib import Path

import numpy as np
import uproot

import hepunfold as hu

LUMINOSITY_BY_YEAR = {2017: 41.5, 2018: 59.8}
EFFICIENCY_BY_YEAR = {2017: 0.9, 2018: 0.95}
TOP_CROSS_SECTION, TRUE_TOP_RATE = 200, 1.3  # the simulation is too low by this factor

rng, tutorial_directory = np.random.default_rng(1), Path(__file__).parent
Path("ntuples").mkdir(exist_ok=True)


def read_jets(generator):
    with uproot.open({tutorial_directory / "data" / f"{generator}.root": "jets"}) as tree:
        return tree.arrays(filter_name=["*_pt", "*_width", "*_pass", "gen_eta"], library="np")


def write_tree(name, columns):
    with uproot.recreate(f"ntuples/{name}.root", compression=None) as file:
        file.mktree("jets", columns)


def select_rows(columns, mask):
    return {name: values[mask] for name, values in columns.items()}


def split_by_year(jets):
    """Yield each year and its share of `jets`, of which the detector misses some more."""
    probabilities = np.divide(list(LUMINOSITY_BY_YEAR.values()), sum(LUMINOSITY_BY_YEAR.values()))
    years = rng.choice(list(LUMINOSITY_BY_YEAR), len(jets["gen_pt"]), p=probabilities)
    for year, efficiency in EFFICIENCY_BY_YEAR.items():
        sample = select_rows(jets, years == year)
        is_recorded = rng.random(len(sample["gen_pt"])) < efficiency
        yield year, sample | {"reco_pass": sample["reco_pass"].astype(bool) & is_recorded}


def draw_top_events(count):
    return {
        "reco_pt": 180 + rng.exponential(90, count),
        "reco_width": rng.gamma(4, 0.025, count),
        "b_count": rng.binomial(2, 0.55, count),
    }


# %%
scale_slopes = np.array([-0.2, -0.12, -0.05, 0.05, 0.1, 0.25], np.float32)
pdf_slopes = rng.normal(0, 0.08, 50).astype(np.float32)
for year, jets in split_by_year(read_jets("pythia")):
    log_pt = np.log(np.maximum(jets["gen_pt"], 100) / 250, dtype=np.float32)[:, None]
    weights = {"scale_weight": np.exp(log_pt * scale_slopes)}
    write_tree(f"pythia_{year}", jets | weights | {"pdf_weight": np.exp(log_pt * pdf_slopes)})

top_count = 200_000
top_weights = np.full(top_count, TOP_CROSS_SECTION / top_count)
write_tree("top", draw_top_events(top_count) | {"weight": top_weights})

# One hemisphere of Herwig is the signal in the data, and the other is the second simulation.
herwig = read_jets("herwig")
signal = select_rows(herwig, herwig["gen_eta"] > 0)
write_tree("truth", signal)
for year, jets in split_by_year(select_rows(herwig, herwig["gen_eta"] <= 0)):
    write_tree(f"herwig_{year}", jets)
for year, jets in split_by_year(signal):
    observed = select_rows(jets | {"b_count": 0 * jets["reco_pass"]}, jets["reco_pass"])
    top = draw_top_events(rng.poisson(TRUE_TOP_RATE * TOP_CROSS_SECTION * LUMINOSITY_BY_YEAR[year]))
    write_tree(f"data_{year}", {name: np.append(observed[name], top[name]) for name in top})

# %% [markdown]
# Paths are relative to the YAML file, so it is copied next to the ntuples. In a shell, the
# measurement is `hepunfold run publication.yaml`.

# %%
config_text = (tutorial_directory / "publication.yaml").read_text()
Path("publication.yaml").write_text(config_text)
print(config_text)
subprocess.run([sys.executable, "-m", "hepunfold", "run", "publication.yaml"], check=True)

# %% [markdown]
# `publication/` now has the figures, a LaTeX table, the report, and a HEPData submission that is
# ready to upload. The saved result has every source of uncertainty, and further quantities can be
# derived from it.

# %%
result = hu.load("publication/unfolded.root")
rate, rate_error = result.rates["top"]
print(f"top rate: {rate:.3f} +- {rate_error:.3f}, for a true value of {TRUE_TOP_RATE}")
low_pt, *_, high_pt = result.slices().values()
print(high_pt / low_pt)
