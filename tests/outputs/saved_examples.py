"""The files in tests/data/saved, which every later version must read.

`python -m tests.outputs.saved_examples` writes the missing files, and records reference values that
it computes from each object before saving it. Never regenerate an existing file.
"""

import json
from pathlib import Path

import hist
import numpy as np

import hepunfold as hu
from hepunfold import ratios

SAVED_DIRECTORY = Path(__file__).parents[1] / "data" / "saved"
REFERENCE_FILE = SAVED_DIRECTORY / "numbers.json"
DATA = [90, 60, 40]
POINTS = np.array([-0.5, 0.1, 0.8])
EDGES = [-1, 0, 1, 2]

rng = np.random.default_rng(0)
TRUTH = rng.normal(0, 1, 600)
MEASURED = np.where(rng.random(600) < 0.8, rng.normal(TRUTH, 0.3), np.nan)
SAMPLES = [rng.normal(0, 1, 600), rng.normal(0.2, 0.9, 600)]
THETA = rng.uniform(-0.3, 0.3, 600)


def fill_response():
    axis = hist.axis.Variable(EDGES, name="x", label="$x$ [GeV]")
    response = hu.Response.empty(axis, axis).fill(MEASURED, TRUTH, 1 + THETA)
    return response.fill(MEASURED + 0.05, TRUTH, 1 + THETA, variation="shift")


def build_unfolder(method, **options):
    rate = hu.Systematic("rate", scale={"qcd": 0.1}, group="backgrounds")
    return hu.Unfolder(
        fill_response(), method, background={"qcd": [5, 3, 2]}, systematics=[rate], **options
    )


def unfold_sliced_result():
    outer_axis = hist.axis.Variable([-1, 0, 2], name="x")
    binning = hu.Binning.sliced(outer_axis, [[-0.3, 0, 0.3], [-0.3, -0.1, 0.1, 0.3]], name="y")
    response = hu.Response.empty(binning, binning).fill((MEASURED, THETA), (TRUTH, THETA))
    return hu.Unfolder(response, "ibu").unfold([30, 40, 30, 20, 25]).normalized("x").density()


def join_derived_results():
    unfolder = build_unfolder("fbu", samples=50)
    a, b = unfolder.unfold(DATA), unfolder.unfold([70, 80, 30])
    return hu.join_results({"shape": a.normalized(), "ratio": a / b})


def build_omnifold():
    return hu.OmniFold(MEASURED, TRUTH, iterations=1, bootstraps=2, steps=20)


def build_omnifold_with_systematics():
    """Return a model with the keys that are new in format 2."""
    other_sample = hu.EventSample(MEASURED[100:], TRUTH[100:], observables={"theta": THETA[100:]})
    return hu.OmniFold(
        MEASURED,
        TRUTH,
        iterations=1,
        background={"top": hu.EventSample(SAMPLES[0], weight=0.1)},
        observables={"theta": THETA},
        systematics=[
            hu.Systematic("generator", response=other_sample, group="model"),
            hu.Systematic("rate", scale={"signal": 0.02, "top": 0.1}),
        ],
        bootstraps=2,
        steps=20,
    )


def get_result_arrays(result):
    return [result.values, result.volumes, *result.interval(), *result.uncertainties.values()]


def get_response_arrays(response):
    varied_counts = response.variations["shift"].sumw
    return [response.matrix, response.acceptance, response.truth.variances(), varied_counts]


def build_channel_unfolder():
    """Return an unfolder with the keys that are new in format 2."""
    response = fill_response()
    return hu.Unfolder(
        {"2017": response, "2018": 2 * response, "sideband": None},
        "profile",
        background={"2017": {"top": [5, 3, 2]}, "sideband": {"top": [100]}},
        systematics=[hu.Systematic("shift", constrain=False)],
        free_rates=["top"],
        luminosity={"2017": 1, "2018": 2},
    )


def get_channel_arrays(unfolder):
    problem = unfolder.problem
    return [problem.matrix, problem.free_rate_templates, problem.simulations[1].sub_bins.sumw]


# For each file: a function that builds the object, and one that returns its arrays to compare.
EXAMPLES = {
    "response": (fill_response, get_response_arrays),
    "spectrum": (
        lambda: hu.Spectrum(EDGES).fill(TRUTH, event=np.arange(600) // 2),
        lambda spectrum: [spectrum.values, spectrum.cov],
    ),
    "result_sliced": (unfold_sliced_result, get_result_arrays),
    "result_profile": (lambda: build_unfolder("profile").unfold(DATA), get_result_arrays),
    "result_posterior": (
        lambda: build_unfolder("fbu", samples=200).unfold(DATA),
        lambda result: [*get_result_arrays(result), result.mode, result.samples[:3]],
    ),
    "unfolder_ibu": (
        lambda: build_unfolder("ibu", iterations=6),
        # These options give the errors of the version that saved the file.
        lambda unfolder: get_result_arrays(unfolder.replace(roounfold_bins=True).unfold(DATA)),
    ),
    "unfolder_channels": (build_channel_unfolder, get_channel_arrays),
    "result_joined": (
        join_derived_results,
        lambda joined: [*get_result_arrays(joined), (joined.parts["ratio"] ** 2).errors],
    ),
    "result_rates": (
        lambda: build_channel_unfolder().unfold(
            {"2017": DATA, "2018": [170, 110, 80], "sideband": [120]}
        ),
        lambda result: [*get_result_arrays(result), result.rates["top"]],
    ),
    "unfolder_npu": (
        lambda: build_unfolder("npu").fit(DATA),
        lambda unfolder: [unfolder.problem.matrix, unfolder.problem.background.values],
    ),
    "ratio": (
        lambda: ratios.Ratio(steps=20).fit(*SAMPLES[::-1]),
        lambda model: [model.log_ratio(POINTS), model.log_ratio_error(POINTS)],
    ),
    "parameter_fit": (
        lambda: hu.fit_parameters(
            lambda rate: rate * np.array([5, 4, 2]), {"rate": 20}, build_unfolder("ibu"), DATA
        ),
        lambda fit: [fit.values["rate"], fit.cov, fit.interval()["rate"], fit.chi2, fit.folded],
    ),
    "reweighter": (
        lambda: ratios.Reweighter(steps=20).fit(*SAMPLES),
        lambda model: [model.predict_weights(POINTS)],
    ),
    "mixture_ratio": (
        lambda: ratios.MixtureRatio(steps=20).fit(SAMPLES),
        lambda model: [model.log_ratio(POINTS, [0.2, 0.8], [0.5, 0.5])],
    ),
    "parameterized_ratio": (
        lambda: ratios.ParameterizedRatio(steps=20).fit(TRUTH + THETA, THETA, TRUTH + THETA),
        lambda model: [model.log_ratio(POINTS, [0.1])],
    ),
    "omnifold": (build_omnifold, lambda model: [model.iterations, model.simulated.measured[:8]]),
    "unfolded": (
        lambda: build_omnifold().unfold(SAMPLES[1]),
        lambda unfolded: [unfolded.weights[:5], *get_result_arrays(unfolded.result(EDGES))],
    ),
    "omnifold_systematics": (
        build_omnifold_with_systematics,
        lambda model: [model.simulated.observables["theta"][:8]],
    ),
    "unfolded_systematics": (
        lambda: build_omnifold_with_systematics().unfold(SAMPLES[1]),
        lambda unfolded: get_result_arrays(unfolded.result([-0.3, 0, 0.3], "theta")),
    ),
}


def compute_reference_values(name, obj):
    _, get_arrays = EXAMPLES[name]
    return np.concatenate([np.ravel(array) for array in get_arrays(obj)])


def write_missing_files():
    references = json.loads(REFERENCE_FILE.read_text()) if REFERENCE_FILE.exists() else {}
    for name, (build_object, _) in EXAMPLES.items():
        if not (path := SAVED_DIRECTORY / f"{name}.root").exists():
            obj = build_object()
            references[name] = compute_reference_values(name, obj).tolist()
            hu.save(obj, path)
            lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in references.items())
            REFERENCE_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_missing_files()
