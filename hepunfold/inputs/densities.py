"""Detect contents that were divided by the bin widths, and so are no sums of weights."""

import math
from functools import reduce

import numpy as np

from hepunfold.binning import Binning
from hepunfold.binning.cells import pad_flow_cells, strip_flow_cells
from hepunfold.errors import InputError
from hepunfold.inputs.histogram import Histogram
from hepunfold.inputs.sparse import AnyHistogram
from hepunfold.inputs.variances import MAX_ROUND_QUOTIENT, has_poisson_variances
from hepunfold.typing import Array

ROUNDING_RTOL = 1e-5  # of contents that were stored as float32 or printed with six digits
VOLUME_RTOL = 1e-3  # of bin volumes from float32 edges
MAX_COINCIDENCE_PROBABILITY = 1e-4  # that other contents show the evidence of a density
# Fewer distinct contents can be round numbers that give integers by coincidence.
MIN_DISTINCT_COUNTS = 4
# A quantity is inversely proportional to the volumes if multiplying by them reduces the standard
# deviation of its logarithm to this fraction.
MAX_SCATTER_RATIO = 0.1


def check_not_density(
    histogram: AnyHistogram, binning: Binning | None = None, *, has_covariance: bool = False
) -> None:
    """Raise an `InputError` if `histogram` was divided by its bin volumes.

    A density with its own errors and equal bins is accepted: it is a multiple of the counts.

    Parameters
    ----------
    histogram
        A spectrum or a migration matrix.
    binning
        The bins that a plain array refers to.
    has_covariance
        Whether the errors are given separately.
    """
    if (cells := _read_cells_in_range(histogram, binning)) is None:
        return
    values, variances, volumes = cells
    is_filled = (values > 0) & np.isfinite(volumes)
    values, variances, volumes = values[is_filled], variances[is_filled], volumes[is_filled]
    if values.size < 2:
        return

    has_weights = bool(np.all(variances > 0)) and not has_poisson_variances(values, variances)
    if (has_weights or has_covariance) and _are_equal(volumes):
        return
    if abs(values @ volumes - 1) < ROUNDING_RTOL and np.any(values != np.rint(values)):
        evidence = "it is normalized to an integral of 1"
    elif _are_counts_per_volume(values, volumes):
        evidence = "its contents times the bin widths are integers"
    elif has_weights and is_inverse_to_volumes(variances / values, volumes):
        evidence = "its weights are inversely proportional to the bin widths"
    else:
        return
    raise create_density_error(histogram.name, evidence)


def _read_cells_in_range(
    histogram: AnyHistogram, binning: Binning | None
) -> tuple[Array, Array, Array] | None:
    """Return the values, variances and volumes, or None if the volumes are unknown."""
    widths = [np.diff(axis.edges) for axis in histogram.axes]
    if not isinstance(histogram, Histogram):
        if histogram.is_array:
            return None
        pairs = zip(widths, histogram.cells, strict=True)
        factors = (pad_flow_cells(item, np.inf).take(cells) for item, cells in pairs)
        return histogram.sumw, histogram.variances, reduce(np.multiply, factors)
    if histogram.binning is not None:
        return None
    values, variances = strip_flow_cells(histogram.sumw), strip_flow_cells(histogram.variances)
    if not histogram.is_array:
        return values, variances, reduce(np.multiply.outer, widths)
    if binning is not None and values.size == binning.size:
        return values, variances, binning.volumes.reshape(values.shape)
    return None


def create_density_error(name: str, evidence: str) -> InputError:
    """Create the error for the input `name`, which `evidence` shows to be a density."""
    return InputError(
        f"{name} is a density, not a number of events: {evidence}. Pass the counts, and call "
        "density() or normalized() on the result. If these are expected counts, pass their "
        "variances too."
    )


def is_inverse_to_volumes(quantity: Array, volumes: Array) -> bool:
    """Return True if the positive `quantity` is proportional to ``1 / volumes``, which vary."""
    if quantity.size < 2 or _are_equal(volumes):
        return False
    # With few bins, the agreement must be closer to exclude a coincidence.
    max_ratio = min(MAX_SCATTER_RATIO, MAX_COINCIDENCE_PROBABILITY ** (1 / (quantity.size - 1)))
    return bool(np.log(quantity * volumes).std() < max_ratio * np.log(quantity).std())


def _are_equal(volumes: Array) -> bool:
    return bool(np.ptp(volumes) <= VOLUME_RTOL * volumes.max())


def _are_counts_per_volume(values: Array, volumes: Array) -> bool:
    """Return True if ``values * volumes`` are integers, and no simpler explanation fits."""
    products = values * volumes
    if _compute_integer_probability(values) <= MAX_COINCIDENCE_PROBABILITY:
        # Counts are multiples of 1 / volume with a probability of volume, unless they are round.
        probability = math.prod(np.minimum(volumes, 1).tolist())
        if probability > MAX_COINCIDENCE_PROBABILITY or np.median(products) <= MAX_ROUND_QUOTIENT:
            return False
    if _compute_integer_probability(products) > MAX_COINCIDENCE_PROBABILITY:
        return False
    # Counts that were scaled by one factor give integers if each volume is a multiple of it.
    scaled_probability = _compute_integer_probability(values * volumes.min())
    if not _are_equal(volumes) and scaled_probability <= MAX_COINCIDENCE_PROBABILITY:
        return False
    counts = np.unique(np.rint(products))
    return counts.size >= MIN_DISTINCT_COUNTS and math.gcd(*map(int, counts)) == 1


def _compute_integer_probability(values: Array) -> float:
    """Return the probability that arbitrary numbers are as close to integers as `values` are."""
    deviation = max((np.abs(values - np.rint(values)) / values).max(), np.finfo(float).eps)
    if deviation > ROUNDING_RTOL:
        return 1.0
    return math.prod(np.minimum(2 * deviation * values, 1).tolist())
