"""The large measurements through the command line and a coffea processor."""

import io
import tempfile
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path

import hist
import numpy as np
import uproot

import hepunfold as hu
from benchmarks.harness import Benchmark, time_cold_start, time_process
from tests.cases.large import BandedProblem

THNSPARSE_FILE = Path(__file__).parent / "data" / "sparse_response.root"
JOB_COUNT = 10
EVENT_COUNT = 1_000_000
CONFIGURATION = """
response: {migration: "inputs.root:nominal/migration", truth: "inputs.root:nominal/truth"}
data: inputs.root:data
systematics:
  detector: {response: "inputs.root:*/migration", constrain: true, combine: quadrature}
method: profile
outputs:
  result: unfolded.root
  csv: table.csv
  json: table.json
  plot: spectrum.pdf
  report: report.html
  hepdata: hepdata
"""


def format_size(size):
    return " x ".join(map(str, size))


def write_histograms(size, directory):
    """Write a TH2D for each variation, and the configuration. Return their paths."""
    problem, path = BandedProblem(*size), Path(directory, "inputs.root")
    measured_axis, truth_axis = problem.axes
    edges = measured_axis.edges, truth_axis.edges
    with uproot.recreate(path) as file:
        file["data"] = problem.draw_data().astype(float), measured_axis.edges
        file["nominal/truth"] = problem.truth_counts, truth_axis.edges
        file["nominal/migration"] = problem.counts.toarray(), *edges
        for name, counts in map(problem.build_variation, range(problem.systematic_count)):
            cells = np.stack([counts.toarray()] * 2, axis=-1)  # the sums of w and of w squared
            file[f"{name}/migration"] = hist.Hist(*problem.axes, storage="weight", data=cells)
    path.with_suffix(".yaml").write_text(CONFIGURATION)
    return path


def write_unfolder(size, directory):
    """Save a `profile` unfolder with sparse variations, and its data. Return their paths."""
    problem = BandedProblem(*size)
    systematics = problem.generate_systematics(constrain=True)
    paths = Path(directory, "unfolder.root"), Path(directory, "data.npy")
    hu.save(hu.Unfolder(problem.build_response(), "profile", systematics=systematics), paths[0])
    np.save(paths[1], problem.draw_data())
    return paths


def generate_events(problem, event_count, seed):
    """Return the measured and true values of an exponential spectrum. A miss is NaN."""
    rng = np.random.default_rng(seed)
    truth = rng.exponential(problem.truth_count / 3, event_count) % problem.truth_count
    is_measured = rng.random(event_count) < problem.efficiency
    return np.where(is_measured, rng.normal(truth, problem.resolution), np.nan), truth


def fill_response(problem, measured, truth):
    """Fill the nominal response, and one reweighted variation for each systematic."""
    response = hu.Response.empty(*problem.axes).fill(measured, truth)
    for index in range(problem.systematic_count):
        weights = np.where(measured % (index + 2) < 1, 1.002, 1)
        response.fill(measured, truth, weight=weights, variation=f"weight{index}")
    return response


def write_job_outputs(size, directory):
    problem = BandedProblem(*size)
    paths = [Path(directory, f"job{index}.root") for index in range(JOB_COUNT)]
    for seed, path in enumerate(paths):
        events = generate_events(problem, EVENT_COUNT // JOB_COUNT, seed)
        hu.save(fill_response(problem, *events), path)
    return paths


def write_tree(size, directory):
    path, names = Path(directory, "events.root"), ("reco", "gen")
    with uproot.recreate(path) as file:
        tree = file.mktree("Events", dict.fromkeys(names, float))
        for seed in range(JOB_COUNT):
            events = generate_events(BandedProblem(*size), EVENT_COUNT // JOB_COUNT, seed)
            tree.extend(dict(zip(names, events, strict=True)))
    return path


def run_coffea_job(size, path):
    from coffea import processor
    from coffea.nanoevents import BaseSchema

    problem = BandedProblem(*size)

    class FillProcessor(processor.ProcessorABC):
        def process(self, events):
            columns = events.reco.to_numpy(), events.gen.to_numpy()
            return {"response": fill_response(problem, *columns)}

    runner = processor.Runner(processor.IterativeExecutor(status=False), schema=BaseSchema)
    with redirect_stdout(io.StringIO()):  # coffea prints its progress despite status=False
        response = runner({"sample": {"files": {path: "Events"}}}, FillProcessor())["response"]
    measured, _ = generate_events(problem, EVENT_COUNT // 5, seed=JOB_COUNT)
    data = np.histogram(measured, problem.axes[0].edges)
    systematics = [hu.Systematic("weight", combine="quadrature")]
    hu.save(hu.Unfolder(response, "profile", systematics=systematics).unfold(data), "unfolded.root")


def list_jobs(small_size, medium_size, directory):
    """Return, for each name, a function that writes the inputs and returns the arguments."""
    get_histogram_file = cache(partial(write_histograms, small_size, directory))
    small, medium = format_size(small_size), format_size(medium_size)

    def list_th2_arguments():
        path = get_histogram_file()
        return [
            *("unfold", "--method=profile", f"--data={path}:data", "-o", "unfolded.root"),
            *(f"--response={path}:nominal/migration", f"--truth={path}:nominal/truth"),
            *(f"--systematic=detector={path}:*/migration", "--combine=detector=quadrature"),
        ]

    def list_saved_arguments():
        unfolder_path, data_path = write_unfolder(medium_size, directory)
        return "unfold", f"--unfolder={unfolder_path}", f"--data={data_path}", "-o", "unfolded.root"

    thnsparse_arguments = [
        *("unfold", "--method=ibu", f"--response={THNSPARSE_FILE}:migration"),
        *(f"--{key}={THNSPARSE_FILE}:{key}" for key in ("truth", "data")),
        *("-o", "unfolded.root", "-o", "table.csv", "-o", "report.html"),
    ]
    return {
        f"`hepunfold inspect`, {small}, TH2D": lambda: ["inspect", get_histogram_file()],
        f"`hepunfold unfold`, {small}, TH2D": list_th2_arguments,
        f"`hepunfold run` with all outputs, {small}, TH2D": lambda: [
            *("run", get_histogram_file().with_suffix(".yaml"), "-o", ".")
        ],
        f"`hepunfold unfold`, {medium}, saved unfolder": list_saved_arguments,
        "`hepunfold inspect`, 10000 x 10000, THnSparse": lambda: ["inspect", THNSPARSE_FILE],
        "`hepunfold unfold` with a report, 10000 x 10000, THnSparse": lambda: thnsparse_arguments,
        f"`hepunfold merge`, {small}, {JOB_COUNT} files": lambda: [
            *("merge", *write_job_outputs(small_size, directory), "-o", "sum.root")
        ],
    }


def time_command(list_arguments):
    return time_process("-m", "hepunfold", *list_arguments())


def time_coffea_job(size, directory):
    return time_cold_start(run_coffea_job, size, str(write_tree(size, directory)))


def list_benchmarks(small_size, medium_size):
    with tempfile.TemporaryDirectory() as directory:
        for name, list_arguments in list_jobs(small_size, medium_size, directory).items():
            yield Benchmark(name, partial(time_command, list_arguments))
        yield Benchmark(
            f"a coffea processor and `profile`, {format_size(small_size)}, a million events",
            partial(time_coffea_job, small_size, directory),
        )
