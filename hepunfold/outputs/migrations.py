"""Upgrade the records of earlier format versions, so that `from_record` reads only the latest."""

import numpy as np

from hepunfold.result import Chi2
from hepunfold.typing import Record

FORMAT_VERSION = 2


def migrate_record(record: Record, kind: str, version: int) -> Record:
    """Upgrade the `record` of a saved `kind` from format `version`, in place, and return it."""
    if version < 2:
        _upgrade_format_1(record, kind)
    return record


def _upgrade_format_1(record: Record, kind: str) -> None:
    """Add the keys that are new in format 2."""
    if kind == "Unfolder":
        _add_channel_keys(record["problem"])
        _add_systematic_keys(record["problem"])
        if record["learned"] and record["learned"]["recipe"] == "guided":
            record["learned"] = None  # the pretrained flow replaces one of another architecture
    if kind == "MixtureRatio":
        _split_component_samples(record)
    if kind == "ParameterizedRatio":
        record["model"]["refit"] = None
        record.setdefault("sizes", np.array([len(record["pool"][0])]))
    if kind in ("Response", "Unfolder"):
        _add_sub_bins(record)
    if kind == "Result":
        _add_p_value(record["estimate"]["diagnostics"])
        _add_rates(record["estimate"])
        _add_replica_counts(record["estimate"])
        _add_derivation_keys(record)
    if kind == "Unfolded":
        iterations = record["settings"]["iterations"]
        record["convergence"] = {"iterations": iterations, "is_converged": None, "bias": None}
    if kind in ("OmniFold", "Unfolded"):
        record["simulated"]["observables"], record["systematics"] = {}, []
    if kind == "OmniFold":
        events, weights = record.pop("background")
        record["backgrounds"] = {"background": [events, weights]} if len(weights) else {}


def _add_channel_keys(problem: Record) -> None:
    problem["luminosity_fractions"] = [1.0] * len(problem["channels"])
    problem["total_luminosity"] = None
    problem["free_rates"] = []


def _add_systematic_keys(problem: Record) -> None:
    for systematic in problem["variations"]:
        systematic |= {"constrain": None, "combine": None, "smooth": False}
        for variation in systematic["sides"]:
            variation |= {"background_variances": {}, "data_variances": {}}


def _add_rates(estimate: Record) -> None:
    for step in (estimate, *estimate["history"]):
        step["rates"] = {}
        step["nuisance_samples"] = {}


def _add_derivation_keys(result: Record) -> None:
    result |= {"quantity": "", "is_additive": True, "parts": {}}
    estimate = result["estimate"]
    for step in (estimate, *estimate["history"]):
        step["lineage"] = None
    # The shift that `cross_section` added was that for a lower luminosity.
    shift = estimate["shifts"].get("luminosity")
    if result["luminosity"] and shift is not None and np.all(shift * estimate["values"] >= 0):
        estimate["shifts"]["luminosity"] = -shift


def _add_sub_bins(node: object) -> None:
    """Mark the positions inside the truth bins as unknown, in all simulated counts of `node`."""
    if isinstance(node, dict) and node.keys() == {"sumw", "sumw2", "uncorrected"}:
        node["sub_bins"] = None
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            _add_sub_bins(child)


def _add_p_value(diagnostics: Record) -> None:
    if "chi2" in diagnostics:
        diagnostics["p_value"] = Chi2(diagnostics["chi2"], diagnostics["ndf"]).p_value


def _add_replica_counts(estimate: Record) -> None:
    """Divide OmniFold's bootstraps equally among the samples, as only their total was saved."""
    if bootstraps := estimate["diagnostics"].get("bootstraps"):
        sources = [name for name in estimate["parts"] if name in {"data", "response", "background"}]
        replica_count = (bootstraps - 1) // len(sources)
        estimate["diagnostics"]["replicas"] = dict.fromkeys(sources, replica_count)


def _split_component_samples(record: Record) -> None:
    """Split a mixture's concatenated events, whose weights sum to 1 in each component."""
    events, weights = record.pop("pool")
    totals = np.cumsum(weights)
    ends = [1 + np.abs(totals - index).argmin() for index in range(1, len(record["names"]))]
    record["samples"] = list(zip(np.split(events, ends), np.split(weights, ends), strict=True))
    record.setdefault("sizes", np.array([len(events) for events, _ in record["samples"]]))
