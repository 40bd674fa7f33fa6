"""The result of `fit_parameters`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hepunfold.errors import FitError, HepunfoldError, check_level
from hepunfold.linalg import make_read_only, split_covariance
from hepunfold.parameter_fit.minimum import Minimum
from hepunfold.result import Chi2
from hepunfold.result.chi2 import format_chi2
from hepunfold.result.intervals import widen_limits
from hepunfold.result.mappings import FrozenMapping
from hepunfold.result.records import LEVEL_TOLERANCE
from hepunfold.result.result import UnavailableAttributeError
from hepunfold.result.summary import MIN_P_VALUE
from hepunfold.statistics import ONE_SIGMA, convert_level_to_sigmas
from hepunfold.table import Table, format_with_error
from hepunfold.typing import FloatArray, Record

if TYPE_CHECKING:
    from iminuit import Minuit

type Intervals = dict[str, tuple[float, float]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ParameterFit:
    """The fitted parameters of a model. Matrices are in the order of `values`.

    Attributes
    ----------
    values
        The value of each parameter, by name.
    uncertainties
        The covariance from each source: the data, the response, the backgrounds, the shape
        correction and each systematic. That of free rates is part of ``"data"``.
    chi2
        The deviance of the data, with its `ndf` and `p_value`. It allows for all sources.
    pulls, rates
        As for a `Result`.
    truth, folded
        The fitted model in the truth bins, and the expected counts in the flat measured bins.
    unfitted
        The sources that were propagated without a fit, and that `minuit` therefore lacks.
    is_shape_corrected
        False if the response was used with its simulated shape inside the truth bins.
    """

    values: Mapping[str, float]
    uncertainties: Mapping[str, FloatArray]
    chi2: Chi2
    pulls: Mapping[str, tuple[float, float]]
    rates: Mapping[str, tuple[float, float]]
    truth: FloatArray
    folded: FloatArray
    unfitted: tuple[str, ...]
    is_shape_corrected: bool
    _minimum: Minimum | None = None
    _saved_intervals: Intervals | None = None

    def __post_init__(self) -> None:
        for name in "values", "uncertainties", "pulls", "rates":
            object.__setattr__(self, name, FrozenMapping(getattr(self, name)))
        for name in "truth", "folded":
            object.__setattr__(self, name, make_read_only(getattr(self, name)))

    @property
    def cov(self) -> FloatArray:
        """The total covariance."""
        return np.sum([*self.uncertainties.values()], 0)

    @property
    def errors(self) -> dict[str, float]:
        """The total standard deviation of each parameter; 0 for a fixed one."""
        return dict(zip(self.values, split_covariance(self.cov)[1].tolist(), strict=True))

    @property
    def correlation(self) -> FloatArray:
        """The correlation matrix of `cov`."""
        return split_covariance(self.cov)[0]

    @property
    def minuit(self) -> Minuit:
        """The `iminuit.Minuit` of the model's parameters. Its cost profiles all other ones."""
        if self._minimum is None:
            raise UnavailableAttributeError("A loaded fit has no minuit, which needs the model.")
        return self._minimum.minuit

    def interval(self, level: float = ONE_SIGMA) -> Intervals:
        """Return the (lower, upper) limits of each parameter from MINOS.

        The `unfitted` sources are added to each side in quadrature.
        """
        check_level(level)
        if self._minimum is None:
            if self._saved_intervals and abs(level - ONE_SIGMA) < LEVEL_TOLERANCE:
                return dict(self._saved_intervals)
            raise HepunfoldError(f"This loaded fit has no interval at level={level}. Fit again.")
        values, sigmas = np.array([*self.values.values()]), convert_level_to_sigmas(level)
        limits = self._minimum.find_limits(sigmas)
        if np.isnan(limits).any():
            raise FitError(f"MINOS found no interval at level={level}. Use errors, or pass limits.")
        variances = sum(np.diag(self.uncertainties[source]) for source in self.unfitted)
        limits = widen_limits(limits, values, sigmas * np.sqrt(variances))
        limits = limits.clip(*self._minimum.bounds)
        return dict(zip(self.values, map(tuple, limits.T.tolist()), strict=True))

    def to_table(self) -> Table:
        """Return the printout: the parameters, their errors by source, and the goodness of fit."""
        errors = self.errors
        rows = {name: (value, errors[name]) for name, value in self.values.items()}
        rows |= {f"rate of {name}": rate for name, rate in self.rates.items()}
        value_cells, error_cells = zip(
            *(format_with_error(*row) for row in rows.values()), strict=True
        )
        source_errors = {key: split_covariance(cov)[1] for key, cov in self.uncertainties.items()}
        totals = np.array([error or np.inf for error in errors.values()])
        sources = sorted(source_errors, key=lambda key: -(source_errors[key] / totals).max())
        source_columns = {"source of uncertainty": sources} | {
            name: [
                format_with_error(source_errors[source][index], errors[name])[0]
                for source in sources
            ]
            for index, name in enumerate(self.values)
        }
        notes = [f"Goodness of fit: {format_chi2(self.chi2, self.chi2.ndf, self.chi2.p_value)}."]
        if self.chi2.p_value < MIN_P_VALUE:
            notes.append("The model does not describe the data, so these errors are unreliable.")
        if not self.is_shape_corrected:
            notes.append("The shape inside the truth bins is that of the simulation.")
        return Table(
            "Fitted parameters",
            {"parameter": list(rows), "value": value_cells, "error": error_cells},
            tuple(notes),
            (Table("", source_columns),),
        )

    def to_record(self) -> Record:
        """Return the record that `hepunfold.save` writes, with the one-sigma intervals."""
        intervals = None
        with suppress(HepunfoldError):
            intervals = {name: list(limits) for name, limits in self.interval().items()}
        return {
            "values": dict(self.values),
            "uncertainties": dict(self.uncertainties),
            "chi2": float(self.chi2),
            "ndf": self.chi2.ndf,
            "pulls": {name: list(pull) for name, pull in self.pulls.items()},
            "rates": {name: list(rate) for name, rate in self.rates.items()},
            "truth": self.truth,
            "folded": self.folded,
            "unfitted": list(self.unfitted),
            "is_shape_corrected": self.is_shape_corrected,
            "interval": intervals,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        pulls, rates, intervals = (
            {name: tuple(pair) for name, pair in (record[key] or {}).items()}
            for key in ("pulls", "rates", "interval")
        )
        return cls(
            values=record["values"],
            uncertainties=record["uncertainties"],
            chi2=Chi2(record["chi2"], record["ndf"]),
            pulls=pulls,
            rates=rates,
            truth=record["truth"],
            folded=record["folded"],
            unfitted=tuple(record["unfitted"]),
            is_shape_corrected=record["is_shape_corrected"],
            _saved_intervals=intervals,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Minuit refers to the model, which is often a function that cannot be pickled.
        return self.from_record, (self.to_record(),)

    def __repr__(self) -> str:
        return self.to_table().text()

    def _repr_html_(self) -> str:
        return self.to_table().html()
