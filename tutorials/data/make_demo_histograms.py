"""Write hepunfold/cli/jet_width.root, the input of `hepunfold demo`, from the tutorial events."""

from pathlib import Path

import hist
import numpy as np
import uproot

DATA_DIRECTORY = Path(__file__).parent
EDGES = [0, 0.015, 0.025, 0.04, 0.06, 0.08, 0.105, 0.13, 0.16, 0.25]
WEIGHT_SLOPE = 10  # of the log weight against the true width, in the reweighted sample


def fill_widths(jets, is_selected, *levels, weights=None):
    axes = [hist.axis.Variable(EDGES, name=level, label="Jet width") for level in levels]
    widths = (jets[f"{level}_width"][is_selected] for level in levels)
    if weights is None:
        return hist.Hist(*axes).fill(*widths)
    return hist.Hist(*axes, storage="weight").fill(*widths, weight=weights[is_selected])


def fill_response(name, jets):
    return {
        f"{name}/migration": fill_widths(jets, find_matched_jets(jets), "reco", "gen"),
        f"{name}/truth": fill_widths(jets, jets["gen_pass"], "gen"),
        f"{name}/measured": fill_widths(jets, jets["reco_pass"], "reco"),
    }


def find_matched_jets(jets):
    return jets["reco_pass"] & jets["gen_pass"] & jets["matched"]


def fill_histograms():
    pythia, herwig = (
        uproot.open(DATA_DIRECTORY / f"{name}.root")["jets"].arrays(library="np")
        for name in ("pythia", "herwig")
    )
    # The second simulation must not share events with the data.
    even_jets, odd_jets = ({name: herwig[name][start::2] for name in herwig} for start in (0, 1))
    is_matched = find_matched_jets(pythia)
    weights = np.exp(-WEIGHT_SLOPE * pythia["gen_width"])
    return {
        **fill_response("pythia", pythia),
        **fill_response("herwig_simulation", odd_jets),
        "herwig/data": fill_widths(even_jets, even_jets["reco_pass"], "reco"),
        "herwig/truth": fill_widths(even_jets, even_jets["gen_pass"], "gen"),
        "reweighted/data": fill_widths(pythia, is_matched, "reco", weights=weights),
        "reweighted/truth": fill_widths(pythia, is_matched, "gen", weights=weights),
    }


if __name__ == "__main__":
    output_path = DATA_DIRECTORY.parents[1] / "hepunfold" / "cli" / "jet_width.root"
    with uproot.recreate(output_path) as file:
        file.update(fill_histograms())
