"""The sentences that accompany a printed result: its diagnostics and recommendations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from hepunfold.binning import Binning
from hepunfold.result.chi2 import format_chi2

MIN_P_VALUE = 1e-3  # about 3 sigma; below it, the goodness of fit is reported as poor
MAX_PULL = 3  # a larger pull is rare even among a hundred systematics
MIN_SHAPE_SHIFT = 1e-6  # relative; far below the precision of any measurement
MAX_PARETO_K = 0.7  # above it, importance sampling is unreliable (arXiv:1507.02646)
# Weights with a higher efficiency are all close to their mean, so the shape of their tail is
# irrelevant, and the printout saves the time to fit it.
MAX_TAIL_TESTED_EFFICIENCY = 0.9
MAX_LISTED_COUNT = 4  # further bins or names are only counted

MODEL_LABELS = frozenset({"model", "generator"})  # a name or group that marks a second simulation
MODEL_DEPENDENCE_NOTICE = (
    "No second simulation covers the response's model dependence. Add another simulation's "
    'response as a systematic whose name or group is "model" or "generator".'
)
MISMATCH_NOTICE = (
    "No truth spectrum describes the data: check the response, the backgrounds and the systematics."
)

# The format of each diagnostic that is a regularization parameter.
_REGULARIZATION_FORMATS = {
    "iterations": "iterations = {}",
    "k": "k = {}",
    "tau": "tau = {:.3g}",
    "amplitude": "amplitude = {:.3g}",
    "length": "length = {:.3g}",
}
# The sentence for each diagnostic that lists truth bins, shown if the list is not empty.
_BIN_DESCRIPTIONS = {
    "at_bound": "The fit is at zero in {}.",
    "skipped": "Sums skip bins that are not measured.",
}
_BIN_RECOMMENDATIONS = {
    "prior_dominated": (
        'The data barely constrain {}, so the prior matters: use wider bins, or prior="smooth".'
    ),
    "degenerate": (
        'The data do not determine {}: quote intervals, and use wider bins or tau="sure".'
    ),
    "empty": (
        "The errors of {} are too small, as they depend on data with zero variance: "
        'use wider bins there, or "fbu" or "profile".'
    ),
    "unsimulated": (
        "No simulated event lies in {}, so the result is 0 with an error that bounds the content: "
        "merge bins, or simulate more events."
    ),
    "unconstrained": "The efficiency is zero in {}, so nothing is measured there.",
}


def describe_diagnostics(diagnostics: Mapping[str, Any], binning: Binning) -> list[str]:
    """Return sentences on the goodness of fit, the regularization, the sampling and the bins."""
    sentences = []
    if diagnostics.get("asimov"):
        sentences.append("Asimov data: these are the expected uncertainties, not a measurement.")
    elif diagnostics.get("ndf"):
        test = format_chi2(diagnostics["chi2"], diagnostics["ndf"], diagnostics["p_value"])
        sentences.append(f"Goodness of fit: {test}.")
    elif "ndf" in diagnostics:
        sentences.append(
            f"Goodness of fit: not tested. {describe_untested_fit(diagnostics['chi2'])}"
        )
    if parameters := [
        template.format(diagnostics[key])
        for key, template in _REGULARIZATION_FORMATS.items()
        if diagnostics.get(key)
    ]:
        selection = f", chosen by {diagnostics['chosen_by']}" if "chosen_by" in diagnostics else ""
        sentences.append(f"Regularization: {', '.join(parameters)}{selection}.")
    if diagnostics.get("converged") is False:
        sentences.append("The iterations have not converged; the errors cover the remaining bias.")
    if "shape_correction" in diagnostics:
        sentences.append(_describe_shape_correction(diagnostics, binning))
    if "prior" in diagnostics and "ess" in diagnostics:
        ess = float(f"{diagnostics['ess']:.2g}")
        sentences.append(f"Posterior: {diagnostics['prior']} prior, {ess:.0f} effective samples.")
    if names := diagnostics.get("pruned"):
        sentences.append(f"Pruned as negligible: {_format_list(names)}.")
    if ignored_counts := diagnostics.get("ignored"):
        sentences.append(
            f"Not used: {sum(ignored_counts.values()):.4g} entries of the data, in "
            f"{len(ignored_counts)} of the measured bins, where no signal is simulated."
        )
    return sentences + _describe_bin_lists(_BIN_DESCRIPTIONS, diagnostics, binning)


def _describe_shape_correction(diagnostics: Mapping[str, Any], binning: Binning) -> str:
    sentence = f"Correction for the shape inside bins: {diagnostics['shape_correction']}."
    if not (shifts := diagnostics.get("shape_shifts")):
        return sentence
    index = max(range(len(shifts)), key=lambda index: abs(shifts[index]))
    if abs(shifts[index]) < MIN_SHAPE_SHIFT:
        return f"{sentence} The data show no slope relative to the simulation, so no bin moved."
    return (
        f"{sentence} It moved bin {binning.describe(index)} most, by {100 * shifts[index]:+.2g}%."
    )


def describe_untested_fit(chi2: float) -> str:
    """Return the reason why a goodness of fit has no p-value."""
    if math.isnan(chi2):
        return "The fit of all truth bins is too large, or it failed."
    return "There are no degrees of freedom: use more measured than truth bins."


def list_recommendations(
    diagnostics: Mapping[str, Any], binning: Binning, pulls: Mapping[str, tuple[float, float]]
) -> list[str]:
    """Return a recommendation for each diagnostic that indicates a problem."""
    templates, recommendations = dict(_BIN_RECOMMENDATIONS), []
    if "operands" in diagnostics:
        templates["unconstrained"] = "The result is not defined in {}."
    if diagnostics.get("p_value", 1) < MIN_P_VALUE:
        recommendations.append(MISMATCH_NOTICE)
        # A fit to mismodeled data empties bins, which another prior would not correct.
        del templates["prior_dominated"], templates["degenerate"]
    if names := [name for name, (pull, _) in pulls.items() if abs(pull) > MAX_PULL]:
        recommendations.append(
            f"The data pull {_format_list(names)} by more than {MAX_PULL} sigma: "
            "check the nominal simulation and the size of the variation."
        )
    recommendations += _describe_bad_pareto_k(diagnostics)
    return recommendations + _describe_bin_lists(templates, diagnostics, binning)


def _describe_bad_pareto_k(diagnostics: Mapping[str, Any]) -> list[str]:
    is_tested = "pareto_k" in diagnostics and diagnostics["efficiency"] < MAX_TAIL_TESTED_EFFICIENCY
    if not (is_tested and (pareto_k := diagnostics["pareto_k"]) > MAX_PARETO_K):
        return []
    text = f"The importance weights are heavy-tailed (Pareto k = {pareto_k:.2f} > {MAX_PARETO_K})"
    if diagnostics["mended"]:
        return [f"{text}, so the samples come from sequential Monte Carlo instead."]
    if diagnostics["sampler"] == "local_moves":
        return [f"{text}, so Metropolis steps correct the bins with few events instead."]
    if diagnostics["sampler"] == "uncorrected":
        return [f'{text}, so the flow misses part of the posterior: use the defaults of "npu".']
    return [
        f"{text}, so the effective sample size may be too high and the tails too short: "
        "compare with another seed, or raise samples."
    ]


def covers_model_dependence(sources: Sequence[str], group_of: Mapping[str, str]) -> bool:
    """Return True if the name or the group of a source marks it as a second simulation."""
    labels = [*sources, *(group_of.get(source, "") for source in sources)]
    return not MODEL_LABELS.isdisjoint(map(str.lower, labels))


def _describe_bin_lists(
    templates: Mapping[str, str], diagnostics: Mapping[str, Any], binning: Binning
) -> list[str]:
    sentences = []
    for key, template in templates.items():
        if indices := diagnostics.get(key):
            # The skipped bins are those of an earlier binning.
            labels = [] if key == "skipped" else list(map(binning.describe, indices))
            noun = "bins" if len(labels) > 1 else "bin"
            sentences.append(template.format(f"{noun} {_format_list(labels)}"))
    return sentences


def _format_list(labels: Sequence[str]) -> str:
    omitted_count = len(labels) - MAX_LISTED_COUNT
    text = "; ".join(labels[:MAX_LISTED_COUNT])
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
