"""``hepunfold demo``: the jet width, as in section 4.2 of the neural posterior unfolding paper."""

from importlib.resources import files
from pathlib import Path

import hepunfold as hu
from hepunfold import plot
from hepunfold.cli.figures import write_figure
from hepunfold.inputs import read_bins
from hepunfold.outputs.atomic_write import check_writable
from hepunfold.outputs.metadata import compute_checksums
from hepunfold.table import Table

IBU_ITERATIONS = 10


def run_demo(output_directory: Path) -> str:
    """Unfold with NPU and IBU, write the result and its figures, and return the comparison."""
    check_writable(output_directory, is_directory=True)
    file = str(files(__package__) / "jet_width.root")
    response, herwig_response = (
        hu.Response(f"{path}/migration", truth=f"{path}/truth", measured=f"{path}/measured")
        for path in (f"{file}:pythia", f"{file}:herwig_simulation")
    )
    systematics = [hu.Systematic("generator", response=herwig_response)]
    data, truth = f"{file}:herwig/data", f"{file}:herwig/truth"
    npu_result = hu.Unfolder(response, systematics=systematics).unfold(data)
    ibu = hu.Unfolder(response, "ibu", systematics=systematics, iterations=IBU_ITERATIONS)
    ibu_result = ibu.unfold(data)

    result_path = output_directory / "unfolded.root"
    spectrum_path = output_directory / "spectrum.png"
    corner_path = output_directory / "corner.png"
    hu.save(npu_result, result_path, provenance={"inputs": compute_checksums([file])})
    write_figure(
        spectrum_path,
        plot.spectrum,
        npu_result,
        predictions={"Truth (Herwig)": truth, f"IBU, {IBU_ITERATIONS} iterations": ibu_result},
        label="NPU",
        ratio_label="Ratio to NPU",
    )
    write_figure(corner_path, plot.corner, npu_result, truth=truth)

    messages = [f"Wrote {path}" for path in (result_path, spectrum_path, corner_path)]
    tables = _format_comparison(npu_result, ibu_result, truth), _format_shape_biases(file)
    return "\n\n".join([*tables, "\n".join(messages)])


def _format_comparison(npu_result: hu.Result, ibu_result: hu.Result, truth_path: str) -> str:
    binning = npu_result.binning
    truth_counts = read_bins(truth_path, binning, "truth", "truth")[0]
    columns = {
        "jet width": list(map(binning.describe, range(binning.size))),
        "NPU mean": npu_result.values.round(),
        "error": npu_result.errors.round(),
        "NPU mode": npu_result.mode.round(),
        "IBU": ibu_result.values.round(),
        "truth": truth_counts,
        "NPU / truth": (npu_result.values / truth_counts).round(3),
    }
    title = (
        "Z+jets: Herwig as data, unfolded with Pythia's response. "
        f"IBU has {IBU_ITERATIONS} iterations."
    )
    note = (
        "The errors include the difference between the generators' responses, from Herwig events "
        "that are not in the data."
    )
    return Table(title, columns, (note,)).text()


def _format_shape_biases(file: str) -> str:
    """Unfold a reweighted copy of the simulation, so that only the shape inside bins differs."""
    response = hu.Response(f"{file}:pythia/migration")
    binning, data = response.truth_binning, f"{file}:reweighted/data"
    truth = read_bins(f"{file}:reweighted/truth", binning, "truth", "truth")[0]
    unfolders = {
        "IBU": hu.Unfolder(response, "ibu", iterations=IBU_ITERATIONS),
        "posterior, uncorrected": hu.Unfolder(response, "fbu", shape_correction=False),
        "posterior": hu.Unfolder(response, "fbu"),
    }
    columns = {
        label: (100 * (unfolder.unfold(data).values / truth - 1)).round(1)
        for label, unfolder in unfolders.items()
    }
    title = "The bias in percent, on Pythia's own matched jets with a steeper spectrum."
    note = "By default the posterior corrects for the simulated shape inside the bins."
    labels = list(map(binning.describe, range(binning.size)))
    return Table(title, {"jet width": labels, **columns}, (note,)).text()
