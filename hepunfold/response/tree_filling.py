"""Fill the counts of a response from TTrees or RNTuples.

This module imports awkward, so `Response.fill_from` imports it on first use.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from hepunfold.binning import Binning
from hepunfold.errors import InputError, check_choice
from hepunfold.events import ExpressionSource, TreeFiles
from hepunfold.events.fill_expressions import FillExpressions
from hepunfold.events.trees import Chunk, map_tree_tasks
from hepunfold.response.accumulator import CountsByVariation, ResponseAccumulator
from hepunfold.typing import Executor

type ExpressionsByVariation = Mapping[str | None, FillExpressions]


def count_tree_entries(
    measured_binning: Binning,
    truth_binning: Binning,
    nominal_sources: Mapping[str, ExpressionSource],
    variations: Mapping[str, Mapping[str, ExpressionSource]],
    files: TreeFiles,
    tree: str | None,
    executor: Executor | None,
) -> Iterator[CountsByVariation]:
    """Yield the counts of each task that `files` is split into.

    `nominal_sources` maps the arguments of `Response.fill_from` to their expressions, and each of
    `variations` replaces some of them.
    """
    for name, overrides in variations.items():
        if not (isinstance(overrides, Mapping) and overrides):
            raise InputError(
                f"The variation {name!r} must be a dict of the arguments that it changes, such as "
                f"{{'weight': '...'}}, not {overrides!r}."
            )
        for key in overrides:
            check_choice(f"key of the variation {name!r}:", key, nominal_sources)

    axis_counts = {"measured": len(measured_binning.axes), "truth": len(truth_binning.axes)}
    expressions_by_variation: dict[str | None, FillExpressions] = {
        None: FillExpressions(nominal_sources, axis_counts)
    }
    for name, overrides in variations.items():
        expressions_by_variation[name] = FillExpressions(
            {**nominal_sources, **overrides}, axis_counts
        )
    branch_names = {
        branch_name
        for expressions in expressions_by_variation.values()
        for branch_name in expressions.branch_names
    }
    count_chunks = partial(_count_chunks, measured_binning, truth_binning, expressions_by_variation)
    return map_tree_tasks(count_chunks, files, tree, sorted(branch_names), executor)


def _count_chunks(
    measured_binning: Binning,
    truth_binning: Binning,
    expressions_by_variation: ExpressionsByVariation,
    chunks: Iterable[Chunk],
) -> CountsByVariation:
    accumulator = ResponseAccumulator(measured_binning, truth_binning, {})
    nominal = expressions_by_variation[None]
    for chunk in chunks:
        # Most variations change at most one side, so they reuse the nominal columns.
        nominal_columns = {
            side: nominal.evaluate_columns(side, chunk) for side in ("measured", "truth")
        }
        for name, expressions in expressions_by_variation.items():
            measured, truth = (
                columns
                if expressions.has_same_columns(nominal, side)
                else expressions.evaluate_columns(side, chunk)
                for side, columns in nominal_columns.items()
            )
            weight = expressions.evaluate_weight(chunk)
            match = expressions.evaluate_match(chunk)
            accumulator.fill(measured, truth, weight, match, name)
    return {None: accumulator.get_nominal_counts()} | accumulator.flush()
