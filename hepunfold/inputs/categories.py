"""Select from the category axes of a coffea-style histogram, such as dataset and systematic."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, cast

import boost_histogram as bh
import hist
import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.errors import InputError, check_choice
from hepunfold.inputs.converters import (
    convert_boost_cells,
    read_filled_cells,
    read_histogram,
    read_uhi_axes,
    validate_contents,
)
from hepunfold.inputs.histogram import GridContents, Histogram
from hepunfold.inputs.root_files import resolve_object
from hepunfold.inputs.sparse import AnyHistogram, SparseHistogram
from hepunfold.inputs.variances import mark_lost_variances
from hepunfold.typing import Array, HistogramLike

DEFAULT_NOMINAL_LABEL = "nominal"

# A label, labels to sum, {label: factor} for a weighted sum, or `sum` or "*" for all labels.
type CategoryChoice = str | int | Iterable[str | int] | Mapping[str, float] | Callable[..., object]
type CategoryChoices = Mapping[str, CategoryChoice]


def select(histogram: HistogramLike, /, **choices: CategoryChoice) -> hist.Hist:
    """Remove category axes from a histogram by selecting or summing their labels.

    Parameters
    ----------
    histogram
        A histogram with named category axes.
    **choices
        For each axis, by name: a label, a list of labels to sum, ``{label: factor}`` for a
        weighted sum, or ``sum`` (also ``"*"``) for all labels. ``sum`` also removes a numeric
        axis, with its flow bins.

    Returns
    -------
    hist.Hist
        A histogram over the remaining axes, with `Weight` storage. A factor scales the values,
        and its square scales the variances.

    Examples
    --------
    >>> h = hist.Hist.new.StrCat(["ttbar", "tW"], name="dataset").Reg(2, 0, 2, name="x").Weight()
    >>> h = h.fill(dataset=["ttbar", "tW"], x=[0.5, 1.5])
    >>> select(h, dataset={"ttbar": 2, "tW": 0.5}).values().tolist()
    [2.0, 0.5]
    """
    selected = select_counts(read_filled_cells(histogram, "histogram"), choices, histogram)
    return _convert_to_hist(selected)


def select_variations(
    histogram: HistogramLike, axis: str, /, **choices: CategoryChoice
) -> dict[str, hist.Hist]:
    """Return ``{label: histogram}`` for the systematic variations along a category axis.

    A dataset without entries for a variation contributes its nominal entries. The result omits the
    nominal label, and any variation for which none of the selected datasets has entries.

    Parameters
    ----------
    histogram
        A histogram with named category axes.
    axis
        The name of the axis of variations.
    **choices
        The choices for the other category axes, as in `select`. A choice for `axis` names the
        nominal label, which is ``"nominal"`` by default.
    """
    source = VariationSource(resolve_object(histogram), "histogram", axis, choices)
    return {label: _convert_to_hist(varied) for label, varied in source.generate_variations()}


def select_categories[Contents: AnyHistogram](
    histogram: Contents, choices: CategoryChoices
) -> Contents:
    """Apply the `choices` of `select` to a converted histogram."""
    selected: AnyHistogram = histogram
    # Single labels come first, as they shrink the arrays without reading all their elements.
    for axis_name in sorted(choices, key=lambda name: not np.isscalar(choices[name])):
        axis_index = _find_selected_axis(selected, axis_name, choices[axis_name])
        if isinstance(selected, SparseHistogram):  # it has no category axes
            selected = selected.sum_axis(axis_index)
        else:
            selected = _reduce_axis(selected, axis_index, choices[axis_name])
    return cast(Contents, selected)


def select_counts[Contents: AnyHistogram](
    histogram: Contents, choices: CategoryChoices, source: object
) -> Contents:
    """Apply `select_categories`, and `mark_lost_variances` to the selected categories alone.

    Other categories may be weighted, and a factor would give the contents variances.
    """
    selected = select_categories(histogram, choices)
    if histogram.sumw2 is not None:
        return selected
    labels = {
        name: list(choice) if isinstance(choice, Mapping) else choice
        for name, choice in choices.items()
    }
    unscaled = mark_lost_variances(select_categories(histogram, labels), source)
    return selected if unscaled.sumw2 is None else replace(selected, sumw2=unscaled.sumw2)


class VariationSource:
    """A histogram with the category axis `axis_name` of variations, read one label at a time.

    Attributes
    ----------
    axes
        All axes of the histogram.
    other_choices
        The `choices` for the other axes. The one for `axis_name` is the nominal label.
    nominal
        The nominal category, before `other_choices` are applied.
    """

    def __init__(self, source: Any, role: str, axis_name: str, choices: CategoryChoices) -> None:
        self._name, self._source = f"The {role}", source
        # A boost-histogram is not converted as a whole: hundreds of variations take gigabytes.
        if isinstance(source, bh.Histogram):
            self.axes = read_uhi_axes(source, self._name)
        else:
            self._source = read_histogram(source, role)
            self.axes = self._source.axes
        self.other_choices = dict(choices)
        self._nominal_label = self.other_choices.pop(axis_name, DEFAULT_NOMINAL_LABEL)
        if not isinstance(self._nominal_label, str):
            raise InputError(
                f"The choice for the variation axis {axis_name!r} must be its one nominal label, "
                f"not {self._nominal_label!r}."
            )
        self._axis_index = _find_category_axis(self.axes, axis_name)
        self._labels = self.axes[self._axis_index].categories
        check_choice(f"label of {axis_name!r}:", self._nominal_label, self._labels)
        self.nominal = self._read_category(self._labels.index(self._nominal_label))

    def generate_variations(self) -> Iterator[tuple[str, AnyHistogram]]:
        """Yield each other label for which the selected datasets have entries, and its selection.

        A dataset without entries for a label contributes its nominal entries.
        """
        for index, label in enumerate(self._labels):
            if label == self._nominal_label:
                continue
            varied = self._read_category(index)
            # Selecting from an indicator of the filled cells prevents weights from canceling.
            indicator = replace(varied, sumw=varied.sumw != 0, sumw2=None)
            if select_categories(indicator, self.other_choices).sumw.any():
                yield str(label), select_categories(self._complete(varied), self.other_choices)

    def _read_category(self, index: int) -> AnyHistogram:
        if isinstance(self._source, Histogram):
            return _reduce_axis(self._source, self._axis_index, self._labels[index])
        category = self._axis_index, index
        histogram = convert_boost_cells(self._source, self.axes, self._name, True, category)
        validate_contents(histogram)
        return histogram

    def _complete(self, varied: AnyHistogram) -> AnyHistogram:
        """Give the datasets without entries their nominal entries."""
        bin_axes = tuple(
            index
            for index, axis in enumerate(varied.axes)
            if axis.kind != "category" or axis.name not in self.other_choices
        )
        if len(bin_axes) == len(varied.axes):
            return varied
        nominal, has_entries = self.nominal, varied.sumw.any(axis=bin_axes, keepdims=True)
        sumw = np.where(has_entries, varied.sumw, nominal.sumw)
        sumw2 = (
            None if varied.sumw2 is None else np.where(has_entries, varied.sumw2, nominal.variances)
        )
        return replace(varied, sumw=sumw, sumw2=sumw2)


def is_sum_choice(choice: object) -> bool:
    """Return True if `choice` sums over all cells of its axis."""
    return choice is sum or (isinstance(choice, str) and choice == "*")


def _find_selected_axis(histogram: GridContents, axis_name: str, choice: CategoryChoice) -> int:
    """Return the index of the axis `axis_name`. Only a sum applies to a numeric axis."""
    names = [axis.name for axis in histogram.axes]
    if is_sum_choice(choice):
        check_choice("axis", axis_name, list(filter(None, names)))
        return names.index(axis_name)
    if axis_name in names and histogram.axes[names.index(axis_name)].kind != "category":
        raise InputError(
            f"{axis_name!r} is no category axis, so {choice!r} cannot be selected from it. "
            "Remove the axis with sum, or with '*' in a configuration."
        )
    return _find_category_axis(histogram.axes, axis_name)


def _find_category_axis(axes: Iterable[Axis], axis_name: str) -> int:
    names = [axis.name if axis.kind == "category" else None for axis in axes]
    check_choice("category axis", axis_name, list(filter(None, names)))
    return names.index(axis_name)


def _reduce_axis(histogram: Histogram, axis_index: int, choice: CategoryChoice) -> Histogram:
    factor_by_cell = _parse_choice(choice, histogram.axes[axis_index])

    def sum_cells(sums: Array, power: int) -> Array:
        terms = (
            factor**power * sums.take(cell, axis_index) for cell, factor in factor_by_cell.items()
        )
        return np.asarray(sum(terms))

    is_unweighted = histogram.sumw2 is None and set(factor_by_cell.values()) == {1}
    return replace(
        histogram,
        axes=histogram.axes[:axis_index] + histogram.axes[axis_index + 1 :],
        sumw=sum_cells(histogram.sumw, power=1),
        sumw2=None if is_unweighted else sum_cells(histogram.variances, power=2),
    )


def _parse_choice(choice: Any, axis: Axis) -> dict[int, float]:
    """Validate a `CategoryChoice` and return the factor of each selected cell."""
    if is_sum_choice(choice):
        return dict.fromkeys(range(len(axis) + 2), 1.0)
    axis_name, labels = axis.name, axis.categories
    if isinstance(choice, Mapping):
        factor_by_label = choice
    else:
        factor_by_label = dict.fromkeys([choice] if np.isscalar(choice) else choice, 1.0)
    has_finite_factors = all(
        isinstance(factor, Real) and np.isfinite(float(factor))
        for factor in factor_by_label.values()
    )
    if not (factor_by_label and has_finite_factors):
        raise InputError(
            f"Choose one or more labels of {axis_name!r}, with finite factors, not {choice!r}."
        )
    for label in factor_by_label:
        check_choice(f"label of {axis_name!r}:", label, labels)
    # Cell 0 is the underflow.
    return {labels.index(label) + 1: float(factor) for label, factor in factor_by_label.items()}


def _convert_to_hist(histogram: AnyHistogram) -> hist.Hist:
    if isinstance(histogram, SparseHistogram):
        histogram = histogram.to_dense()
    binning = Binning(histogram.axes, flow=True)
    return binning.to_hist(histogram.sumw.ravel(), histogram.variances.ravel())
