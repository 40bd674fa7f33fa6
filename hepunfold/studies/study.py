"""The result of a study, and the functions with which all studies build it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

from hepunfold.binning import Binning
from hepunfold.result import Chi2
from hepunfold.table import Table
from hepunfold.typing import Array

if TYPE_CHECKING:
    from hepunfold.plot.figure import AxesLike, Drawn


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of a study. It prints as a table, in a terminal or a notebook.

    Attributes
    ----------
    passed
        The verdict, or None for a study that only measures a quantity, or that had nothing to test.
    summary
        One sentence with the values that determine the verdict.
    numbers
        Numbers and arrays by name, which are also attributes: ``study.p_value``.
    table
        The details. Its title is the name of the study.
    draw
        The function that `plot` calls.
    is_untested
        True for a test without degrees of freedom.
    """

    passed: bool | None
    summary: str
    numbers: Mapping[str, Any]
    table: Table
    draw: Callable[..., Drawn] | None = None
    is_untested: bool = False

    @property
    def title(self) -> str:
        """The display name of the study."""
        return self.table.title

    @property
    def verdict(self) -> Literal["passed", "failed", "not tested", "info"]:
        """``"passed"``, ``"failed"``, ``"not tested"``, or ``"info"`` if the study is no test."""
        if self.is_untested:
            return "not tested"
        return "info" if self.passed is None else "passed" if self.passed else "failed"

    def plot(self, ax: AxesLike | None = None, **options: object) -> Drawn | None:
        """Draw the study on `ax` or in a new figure. Return None if the study has no figure."""
        return self.draw(ax=ax, **options) if self.draw else None

    def __getattr__(self, name: str) -> Any:
        numbers = self.__dict__.get("numbers", {})  # the field is absent during unpickling
        if name not in numbers:
            raise AttributeError(f"This study has no {name!r}. It has: {', '.join(numbers)}.")
        return numbers[name]

    def _build_summary_table(self) -> Table:
        return replace(self.table, title=f"{self.title} [{self.verdict}]: {self.summary}")

    def __repr__(self) -> str:
        return self._build_summary_table().text()

    def _repr_html_(self) -> str:
        return self._build_summary_table().html()


def defer_plot(function_name: str, *arguments: object) -> Callable[..., Drawn]:
    """Bind `arguments` to a function of `hepunfold.plot.studies`, without importing matplotlib."""
    return partial(_call_plot_function, function_name, *arguments)


def _call_plot_function(function_name: str, *arguments: object, **options: object) -> Drawn:
    return resolve_name(f"hepunfold.plot.studies:{function_name}")(*arguments, **options)


def build_bin_table(title: str, binning: Binning, columns: Mapping[str, Any], *notes: str) -> Table:
    """Return a table with one row for each bin."""
    return Table(title, {"bin": list(map(binning.describe, range(binning.size))), **columns}, notes)


def reshape_arrays(flat_arrays: Mapping[str, Array], binning: Binning) -> dict[str, Any]:
    """Reshape each array over flat bins to the shape of the histogram."""
    return {name: values.reshape(binning.shape) for name, values in flat_arrays.items()}


def mark_untested(study: Study, reason: str) -> Study:
    """Return `study` with the verdict "not tested", and with `reason` as its summary."""
    return replace(study, passed=None, summary=reason, is_untested=True)


def unpack_chi2(chi2: Chi2) -> dict[str, float]:
    """Return the entries of `Study.numbers` for a chi-square test."""
    return {"chi2": float(chi2), "ndf": chi2.ndf, "p_value": chi2.p_value}
