"""Derive the totals of a migration matrix from a TEfficiency."""

from dataclasses import replace

import numpy as np

from hepunfold.errors import InputError
from hepunfold.inputs import Histogram
from hepunfold.linalg import safe_divide
from hepunfold.response.projection import Projection

PASSED_RTOL = 1e-4  # the rounding of sums that were accumulated in float32


def infer_total(projection: Projection, efficiency: Histogram) -> Histogram | None:
    """Return the total that a TEfficiency implies, or None if only its fractions apply.

    Its passed entries may include or exclude the entries in the flow bins of the matrix. Their
    counts show which, if the TEfficiency was filled with the same events.
    """
    total = efficiency.denominator
    if total is None:
        return None
    passed, _ = projection.read_total(replace(total, sumw=efficiency.sumw * total.sumw))
    limits = np.sort([projection.matched, projection.contents], axis=0)
    tolerance = PASSED_RTOL * np.abs(passed)
    if np.all((limits[0] - tolerance <= passed) & (passed <= limits[1] + tolerance)):
        return total
    for contents in (projection.contents, projection.matched):
        scale = float(safe_divide(contents.sum(), passed.sum()))
        if np.allclose(scale * passed, contents, rtol=PASSED_RTOL, atol=0):
            return replace(total, sumw=scale * total.sumw, sumw2=scale**2 * total.variances)
    if not projection.flow.any():
        return None
    raise InputError(
        f"{efficiency.name} is a TEfficiency of other events or weights than the matrix, so it is "
        "ambiguous whether it counts the entries in the matrix's flow bins as passed. Pass "
        f"{projection.forms.total}, or a histogram of the fraction that is matched within range."
    )
