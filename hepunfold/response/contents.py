"""The state of a `Response`."""

from dataclasses import dataclass

from hepunfold.response.accumulator import ResponseAccumulator
from hepunfold.response.axis_detection import TruthAxes


@dataclass(frozen=True, eq=False)
class ResponseContents:
    """The counts of a response and the form of its input. `Response` takes it as `migration`.

    Attributes
    ----------
    accumulator
        The binnings, and the counts of each variation.
    specified_totals
        The sides, ``"measured"`` or ``"truth"``, whose unmatched entries are known. A varied
        response inherits the others from the nominal one.
    has_simulated_truth
        False for a matrix of probabilities without a truth spectrum.
    truth_axes
        The `truth_axes` that the user passed, which also apply to a varied matrix.
    summed_axes
        The names of the numeric axes that were summed out, as they are from a varied matrix.
    is_probability_matrix
        Whether the input held probabilities, so that a varied matrix does too.
    """

    accumulator: ResponseAccumulator
    specified_totals: tuple[str, ...] = ("measured", "truth")
    has_simulated_truth: bool = True
    truth_axes: TruthAxes | None = None
    summed_axes: tuple[str, ...] = ()
    is_probability_matrix: bool = False
