"""The refolded spectrum of an estimate, and its goodness of fit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

from hepunfold.errors import FitError
from hepunfold.problem import Dataset, Problem
from hepunfold.result import Estimate
from hepunfold.result.chi2 import format_chi2
from hepunfold.result.mappings import LazyValue
from hepunfold.result.summary import MIN_P_VALUE, MISMATCH_NOTICE
from hepunfold.shape.corrector import ShapeCorrector
from hepunfold.systematics import SHAPE_SOURCE


def add_goodness_of_fit(estimate: Estimate, problem: Problem, data: Dataset) -> Estimate:
    """Add the expected counts, unless the method set them, and the goodness of fit.

    The goodness of fit takes longer than a classical unfolding, so it is computed on first access.
    """
    expected = estimate.expected
    if expected is None:
        expected = problem.fold(estimate.values, data.values) + problem.background.values
    # The data are copied, as the caller may modify its arrays.
    test = _DeferredTest(problem, deepcopy(data), SHAPE_SOURCE in estimate.sources)
    entries = {key: LazyValue(partial(test.get_entry, key)) for key in ("chi2", "ndf", "p_value")}
    return replace(estimate, expected=expected, diagnostics={**estimate.diagnostics, **entries})


@contextmanager
def report_mismatch(problem: Problem, data: Dataset) -> Iterator[None]:
    """Replace the message of a `FitError` if no truth spectrum describes `data`.

    A sampler cannot tell that cause from an unsuitable prior.
    """
    try:
        yield
    except FitError as error:
        test = _DeferredTest(problem, data).entries
        if not test["p_value"] < MIN_P_VALUE:
            raise
        raise FitError(f"The fit failed, with {format_chi2(**test)}. {MISMATCH_NOTICE}") from error


@dataclass(eq=False)
class _DeferredTest:
    problem: Problem
    data: Dataset
    allows_other_shapes: bool = False

    def get_entry(self, key: str) -> float:
        return self.entries[key]

    @cached_property
    def entries(self) -> Mapping[str, float]:
        # Imported here, as the likelihood imports SciPy.
        from hepunfold.methods.goodness_of_fit import compute_goodness_of_fit, is_fit_affordable

        problem = self.problem
        if self.allows_other_shapes and is_fit_affordable(problem):
            problem = ShapeCorrector(problem).correct(self.data)
        return asdict(compute_goodness_of_fit(problem, self.data))
