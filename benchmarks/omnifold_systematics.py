"""OmniFold's propagated systematics, beside training again with each varied simulation.

`python -m benchmarks.omnifold_systematics` prints the table of docs/omnifold.md.
"""

import time
from pathlib import Path

import numpy as np
import uproot

import hepunfold as hu

DATA_DIRECTORY = Path(__file__).parents[1] / "tutorials" / "data"
EDGES = {
    "pt": [150, 200, 230, 270, 330, 450, 3000],
    "mass": [0, 10, 15, 20, 27, 36, 50, 500],
    "width": [0, 0.015, 0.025, 0.04, 0.06, 0.08, 0.12, 0.4],
    "mult": [0, 12, 18, 25, 33, 43, 200],
    "tau21": [0, 0.35, 0.5, 0.65, 0.8, 2],
    "zg": [0, 0.15, 0.22, 0.3, 0.4, 0.51],
}
MIN_MEASURED_PT = 160  # above the cut of the files, so that jets migrate across it


def read_jets(file_name, start=0, stop=40_000, energy_scale=1.0):
    """Return the measured and the truth level."""
    tree = uproot.open(DATA_DIRECTORY / file_name)["jets"]
    jets = tree.arrays(library="np", entry_start=start, entry_stop=stop)
    for name in ("reco_pt", "reco_mass"):
        jets[name] = jets[name] * energy_scale
    jets["reco_pass"] &= jets["reco_pt"] > MIN_MEASURED_PT
    return [
        {name: np.where(jets[f"{level}_pass"], jets[f"{level}_{name}"], np.nan) for name in EDGES}
        for level in ("reco", "gen")
    ]


def join_spectra(unfolded):
    return hu.join_results({name: unfolded.result(edges, name) for name, edges in EDGES.items()})


def main():
    measured, truth = read_jets("pythia.root")
    data, _ = read_jets("herwig.root", stop=30_000)
    data = {name: column[~np.isnan(column)] for name, column in data.items()}
    efficiency_factors = 1 - 0.1 * np.tanh(10 * np.nan_to_num(measured["width"]))
    variations = {
        "scale 0.001%": read_jets("pythia.root", energy_scale=1.00001),
        "efficiency": (measured, truth, efficiency_factors),
        "scale 3%": read_jets("pythia.root", energy_scale=1.03),
        "Herwig": read_jets("herwig.root", 40_000, 80_000),
    }
    systematics = [
        hu.Systematic(name, response=hu.EventSample(*inputs)) for name, inputs in variations.items()
    ]
    result = join_spectra(
        hu.OmniFold(measured, truth, bootstraps=8, systematics=systematics).unfold(data)
    )
    errors = np.sqrt(np.diag(result.uncertainties["data"] + result.uncertainties["response"]))
    nominal = join_spectra(hu.OmniFold(measured, truth, bootstraps=0).unfold(data)).values
    print("variation     propagated  retrained  difference  CPU seconds to retrain")
    for name, inputs in variations.items():
        start_time = time.process_time()
        retrained = join_spectra(hu.OmniFold(*inputs, bootstraps=0).unfold(data)).values - nominal
        shifts = np.array([result.shifts[name], retrained, result.shifts[name] - retrained])
        cells = [*np.sqrt(np.mean((shifts / errors) ** 2, 1)), time.process_time() - start_time]
        print(f"{name:12}" + "".join(f"{cell:11.3f}" for cell in cells))


if __name__ == "__main__":
    main()
