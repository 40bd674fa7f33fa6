"""Conversion of an `Estimate` to and from the record of a saved file."""

from functools import partial

from hepunfold.covariance import deserialize_covariances, serialize_covariances
from hepunfold.errors import HepunfoldError
from hepunfold.inputs.replicas import Replicas
from hepunfold.result.estimate import Estimate, JointDraw
from hepunfold.result.lineage import Dependency, InputSummary
from hepunfold.result.mappings import FrozenMapping
from hepunfold.sparse_low_rank import deserialize_matrix, serialize_matrix
from hepunfold.statistics import ONE_SIGMA
from hepunfold.typing import Array, Record

LEVEL_TOLERANCE = 1e-4  # ONE_SIGMA has four digits


def serialize_estimate(estimate: Estimate) -> Record:
    """Return the record of `estimate`. Of the likelihood, it holds at most one-sigma intervals."""
    diagnostics = dict(FrozenMapping(estimate.diagnostics))  # computes the lazy entries
    # The keys of this diagnostic are bin indices, and JSON allows only strings.
    ignored_counts = diagnostics.pop("ignored", None)
    compute_interval = None if estimate.has_deferred_interval else estimate.compute_interval
    return {
        "values": estimate.values,
        "samples": estimate.samples,
        "nuisance_samples": dict(estimate.nuisance_samples),
        "mode": estimate.mode,
        "smearing": serialize_matrix(estimate.smearing),
        **({"replicas": estimate.replicas.to_record()} if estimate.replicas else {}),
        "expected": estimate.expected,
        "fills_gaps": estimate.interpolates_unconstrained_bins,
        "parts": serialize_covariances(estimate.covariance_by_source),
        "shifts": dict(estimate.shifts),
        "diagnostics": diagnostics,
        "ignored": None if ignored_counts is None else list(map(list, ignored_counts.items())),
        "history": [serialize_estimate(_drop_uncertainties(step)) for step in estimate.history],
        "pulls": {name: list(pull) for name, pull in estimate.pulls.items()},
        "rates": {name: list(rate) for name, rate in estimate.rates.items()},
        "interval": list(compute_interval(ONE_SIGMA)) if compute_interval else None,
        "lineage": _serialize_lineage(estimate),
    }


def deserialize_estimate(record: Record) -> Estimate:
    """Invert `serialize_estimate`."""
    diagnostics = dict(record["diagnostics"])
    if record["ignored"] is not None:
        diagnostics["ignored"] = dict(record["ignored"])
    interval = record["interval"]
    is_deferred = not interval and "interval_backend" in diagnostics
    return Estimate(
        values=record["values"],
        covariance_by_source=deserialize_covariances(record["parts"]),
        shifts=record["shifts"],
        diagnostics=diagnostics,
        samples=record["samples"],
        nuisance_samples=record["nuisance_samples"],
        mode=record["mode"],
        smearing=deserialize_matrix(record["smearing"]),
        replicas=Replicas.from_record(record["replicas"]) if "replicas" in record else None,
        history=tuple(map(deserialize_estimate, record["history"])),
        pulls={name: tuple(pull) for name, pull in record["pulls"].items()},
        rates={name: tuple(rate) for name, rate in record["rates"].items()},
        expected=record["expected"],
        compute_interval=partial(_get_saved_interval, interval)
        if interval or is_deferred
        else None,
        is_interval_deferred=partial(bool, is_deferred),
        interpolates_unconstrained_bins=record["fills_gaps"],
        **_deserialize_lineage(record["lineage"]),
    )


def _serialize_lineage(estimate: Estimate) -> Record | None:
    """Return what correlates `estimate` with others, or None if nothing is known."""
    draw, has_inputs = estimate.draw, estimate.inputs != InputSummary()
    if not (has_inputs or estimate.normalizations or estimate.dependencies or draw):
        return None
    return {
        "inputs": estimate.inputs.to_record(),
        "normalizations": dict(estimate.normalizations),
        "dependencies": [dependency.to_record() for dependency in estimate.dependencies],
        "draw": draw
        and {
            "keys": list(draw.keys),
            "members": [[key, serialize_estimate(item)] for key, item in draw.members.items()],
        },
    }


def _deserialize_lineage(record: Record | None) -> Record:
    """Return the fields of an `Estimate` that `_serialize_lineage` stored."""
    if record is None:
        return {}
    if draw := record["draw"]:
        members = {key: deserialize_estimate(item) for key, item in draw["members"]}
        draw = JointDraw(tuple(draw["keys"]), members)
    return {
        "inputs": InputSummary.from_record(record["inputs"]),
        "normalizations": record["normalizations"],
        "dependencies": tuple(map(Dependency.from_record, record["dependencies"])),
        "draw": draw,
    }


def _drop_uncertainties(step: Estimate) -> Estimate:
    """Return an iteration without its lazy uncertainties, which would each cost an unfolding."""
    return Estimate(
        step.values,
        diagnostics=step.diagnostics,
        interpolates_unconstrained_bins=step.interpolates_unconstrained_bins,
    )


def _get_saved_interval(interval: list[Array] | None, level: float) -> tuple[Array, Array]:
    if not interval:
        raise HepunfoldError(
            "This loaded result has no profile-likelihood intervals, as a large fit saves them "
            "only if they were requested. Use its errors, or unfold again and call interval() "
            "before saving."
        )
    if abs(level - ONE_SIGMA) > LEVEL_TOLERANCE:
        raise HepunfoldError(
            f"A loaded result has its profile-likelihood intervals at level={ONE_SIGMA} only, "
            f"not at level={level}. Unfold again for another level."
        )
    lower, upper = interval
    return lower, upper
