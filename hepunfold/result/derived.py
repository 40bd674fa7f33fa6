"""The public functions of several results: `derive_result` and `join_results`."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning import Axis, Binning, BinningLike
from hepunfold.errors import InputError
from hepunfold.linalg import safe_divide, split_rows
from hepunfold.matrices import stack_rows, to_sparse
from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.result.functions import BatchFunction, apply_function
from hepunfold.result.joining import join_parts
from hepunfold.result.lineage import MAX_DENSE_BIN_COUNT, build_diagonal_matrix
from hepunfold.result.result import Result, get_estimate
from hepunfold.sparse_low_rank import AnyMatrix, SparseLowRankMatrix
from hepunfold.typing import Array, BoolArray

DEFAULT_QUANTITY = "Derived quantity"
# The cube root of the machine precision balances the truncation and the rounding error of a central
# difference, which are then both about 1e-10.
RELATIVE_STEP = 6e-6
MIN_STEP_SIGMAS = 1e-3  # a smaller value is stepped as if it were this fraction of its error
# Each step of all bins with random signs misses a dependence on another bin with probability 1/2.
ELEMENTWISE_TEST_COUNT, ELEMENTWISE_RTOL = 40, 1e-7
BATCH_ARRAY_COUNT = 16  # a batch of steps is sized as if it had this many arrays in one chunk
MAX_SPARSE_FILL = 0.1  # fuller derivatives are stored as a dense array

type DerivedValues = ArrayLike | Mapping[str, float]


def derive_result(
    function: Callable[..., DerivedValues],
    *results: Result,
    binning: BinningLike | None = None,
    quantity: str = DEFAULT_QUANTITY,
) -> Result:
    """Return ``function(a.values, b.values, ...)`` as a result, with all its uncertainties.

    Each source is propagated with numerical derivatives. Systematics of one name are correlated,
    and so are results that come from one unfolding. Posterior samples pass through `function` one
    by one, and give the intervals.

    Parameters
    ----------
    function
        Takes the values of each result, and returns an array, a number or ``{name: number}``. A
        bin that is not measured is NaN.
    binning
        The bins of the output. By default those of the first result with the same shape, or else
        its indices.
    quantity
        The name of the output in figures and tables.

    Examples
    --------
    >>> import hepunfold as hu
    >>> result = hu.Unfolder(hu.Response.from_matrix(np.eye(2)), "invert").unfold([300, 100])
    >>> asymmetry = derive_result(lambda n: (n[0] - n[1]) / n.sum(), result)
    >>> asymmetry.values, asymmetry.errors.round(4)
    (array([0.5]), array([0.0433]))
    """
    if not callable(function):
        raise InputError(f"function must be callable, not a {type(function).__name__}.")
    _check_results(results, "derive_result")
    with np.errstate(all="ignore"):
        nominal = function(*(result.values.copy() for result in results))
    output_shape = _read_output(nominal).shape
    shapes = [result.binning.shape for result in results]

    def evaluate_rows(*spectra: Array) -> Array:
        arrays = (array.reshape(-1, *shape) for array, shape in zip(spectra, shapes, strict=True))
        outputs = [_read_output(function(*row)) for row in zip(*arrays, strict=True)]
        if any(output.shape != output_shape for output in outputs):
            raise InputError(f"function must return the shape {output_shape} for all values.")
        return np.reshape(outputs, (len(outputs), -1))

    labels = list(map(str, nominal)) if isinstance(nominal, Mapping) else []
    output_binning = select_output_binning(output_shape, results, binning, labels)
    return derive_from_batches(evaluate_rows, results, output_binning, quantity)


def join_results(results: Mapping[str, Result]) -> Result:
    """Return one result over the flat bins of all `results`, with the covariance between them.

    Systematics of one name are correlated. So are the statistical errors of results that come from
    one unfolding, or whose data were filled with ``Spectrum(replicas=)``. `Result.parts` has the
    original results by name.
    """
    if not (isinstance(results, Mapping) and all(key and isinstance(key, str) for key in results)):
        raise InputError('join_results takes results by name, as {"mass": a, "width": b}.')
    _check_results(list(results.values()), "join_results")
    return join_parts(results)


def derive_from_batches(
    function: BatchFunction, results: Sequence[Result], binning: Binning, quantity: str
) -> Result:
    """Like `derive_result`, for a function of many flat spectra. For use within hepunfold."""
    values = [result.values.ravel() for result in results]
    with np.errstate(all="ignore"):
        is_defined = np.isfinite(function(*(array[None].copy() for array in values))[0])
        derivatives = [
            _differentiate_function(function, results, index, is_defined)
            for index in range(len(results))
        ]
    return apply_function(
        function, results, derivatives, is_defined, binning, quantity=quantity, is_additive=False
    )


def select_output_binning(
    shape: tuple[int, ...],
    results: Sequence[Result],
    binning: BinningLike | None = None,
    labels: Sequence[str] = (),
) -> Binning:
    """Return the bins of an output of `shape`: `binning`, the `labels`, a result's, or indices."""
    if binning is not None:
        if shape not in ((binning := Binning.of(binning)).shape, (binning.size,)):
            raise InputError(f"function returns the shape {shape}, but binning has {binning}.")
        return binning
    if labels:
        edges = np.arange(len(labels) + 1.0)
        return Binning.of(Axis(edges, "category", "quantity", categories=tuple(labels)))
    matching_binnings = (result.binning for result in results if result.binning.shape == shape)
    return next(matching_binnings, Binning(tuple(map(Axis.from_size, shape))))


def _check_results(results: Sequence[object], function_name: str) -> None:
    if not results:
        raise InputError(f"{function_name} needs at least one Result.")
    for result in results:
        if not isinstance(result, Result):
            raise InputError(f"{function_name} takes Results, not a {type(result).__name__}.")


def _read_output(output: object) -> Array:
    """Return the output of the user's function as a float array with at least one axis."""
    array = np.array(list(output.values()) if isinstance(output, Mapping) else output, ndmin=1)
    if isinstance(output, Mapping) and array.size == len(output):
        array = array.ravel()
    is_named_array = isinstance(output, Mapping) and array.ndim > 1
    if array.dtype.kind not in "fiu" or is_named_array or not array.size:
        raise InputError(
            f"function must return real numbers: one, an array or a dict of single numbers; not "
            f"{output!r:.80}."
        )
    return array.astype(float, copy=False)


def _differentiate_function(
    function: BatchFunction, results: Sequence[Result], index: int, is_defined: BoolArray
) -> AnyMatrix:
    """Return central differences with respect to ``results[index]``, as [its bin, new bin].

    `is_defined` is cleared in place where one is not finite.
    """
    values = [result.values.ravel() for result in results]
    estimate = get_estimate(results[index])
    magnitudes = np.maximum(np.abs(estimate.values), MIN_STEP_SIGMAS * np.sqrt(estimate.variances))
    steps = np.where(np.isfinite(values[index]), RELATIVE_STEP * magnitudes, 0)

    def compute_changes(step_rows: Array) -> Array:
        outputs = []
        for sign in (1, -1):
            spectra = [np.tile(array, (len(step_rows), 1)) for array in values]
            spectra[index] += sign * step_rows
            outputs.append(function(*spectra))
        return np.where(is_defined, (outputs[0] - outputs[1]) / 2, 0)

    if MAX_DENSE_BIN_COUNT < steps.size == is_defined.size:
        # If each output bin follows only its own input, one step of all bins gives the derivatives.
        factors = np.random.default_rng(0).choice([-1, 1], (ELEMENTWISE_TEST_COUNT, steps.size))
        changes = compute_changes(factors * steps) * factors
        if np.isfinite(changes).all() and np.allclose(changes, changes[0], ELEMENTWISE_RTOL, 0):
            return build_diagonal_matrix(safe_divide(changes[0], steps))

    batches = split_rows(steps.size, BATCH_ARRAY_COUNT * sum(array.size for array in values))
    bins = np.arange(steps.size)
    blocks = (
        safe_divide(compute_changes((bins[batch, None] == bins) * steps), steps[batch, None])
        for batch in batches
    )
    return _stack_derivatives(blocks, is_defined)


def _stack_derivatives(blocks: Iterator[Array], is_defined: BoolArray) -> AnyMatrix:
    """Stack `blocks`, and clear `is_defined` in place where a derivative is not finite."""
    stored_blocks, element_count = [], 0
    for block in blocks:
        is_finite = np.isfinite(block)
        is_defined &= is_finite.all(0)
        block[~is_finite] = 0
        fill_count = int(np.count_nonzero(block))
        is_large = block.shape[1] > MAX_DENSE_BIN_COUNT
        is_sparse = is_large and fill_count < MAX_SPARSE_FILL * block.size
        stored_blocks.append(to_sparse(block) if is_sparse else block)
        element_count += fill_count if is_sparse else block.size
        check_memory(
            2 * FLOAT_BYTES * element_count,
            "The derivatives of function",
            "First rebin, project or slice the results.",
        )
    if all(isinstance(block, np.ndarray) for block in stored_blocks):
        return np.concatenate(stored_blocks)
    return SparseLowRankMatrix.from_matrix(stack_rows(list(map(to_sparse, stored_blocks))))
