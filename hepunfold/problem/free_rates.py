"""Backgrounds with a free normalization: validation, and their parameters in the likelihood.

A rate is fitted as a systematic without a constraint, whose effect is linear. It can therefore be
zero or negative, which keeps it unbiased, and its flat prior gives a proper posterior.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.errors import InputError, check_choice
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.problem import Problem
from hepunfold.problem.template_fit import (
    ProfiledSystem,
    build_profiled_system,
    estimate_reference_truth,
)
from hepunfold.problem.variation import ResolvedSystematic, Variation
from hepunfold.statistics import compute_event_weights
from hepunfold.systematics import STATISTICAL_SOURCES
from hepunfold.typing import Array

# If profiling leaves less of a template's norm, the remainder is a rounding error.
MIN_INDEPENDENT_FRACTION = 1e-6
# A rate is not determined if its error exceeds this multiple of the nominal and the fitted rate.
MAX_RELATIVE_ERROR = 10
MIN_DIRECTION_WEIGHT = 0.01  # a rate with less weight is no part of a degenerate combination
PREFIT_COUNT = 2  # the second fit has the variances and systematics at the rates of the first


def read_free_rates(names: str | Iterable[str], problem: Problem) -> tuple[str, ...]:
    """Validate the argument ``free_rates`` of `Unfolder`."""
    if not isinstance(names, Iterable):
        raise InputError(f"free_rates must be a list of background names, not {names!r}.")
    free_rates = (names,) if isinstance(names, str) else tuple(names)
    for index, name in enumerate(free_rates):
        check_choice("background in free_rates", name, list(problem.backgrounds))
        if name in free_rates[:index]:
            raise InputError(f"free_rates lists {name!r} twice. Remove one.")
        if not problem.backgrounds[name].values.sum() > 0:
            raise InputError(f"The background {name!r} in free_rates is empty, so it has no rate.")
    return free_rates


@dataclass(frozen=True, eq=False, kw_only=True)
class FreeRate(ResolvedSystematic):
    """A systematic without a constraint, whose one variation is added linearly to a background.

    The factor on that background is ``center + step * theta``.
    """

    center: float
    step: float


@dataclass(frozen=True, eq=False)
class RateParameterization:
    """``rate = center + step * theta`` for each free rate, with theta of about 0 +- 1 in the data.

    Attributes
    ----------
    nominal_problem
        The problem whose backgrounds the rates multiply.
    """

    nominal_problem: Problem
    centers: Array
    steps: Array

    @classmethod
    def from_prefit(cls, problem: Problem, data: Dataset) -> Self:
        """Fit the rates by least squares; raise an `InputError` if the data do not define them."""
        count = len(problem.free_rates)
        parameterization = cls(problem, np.ones(count), np.ones(count))
        for _ in range(PREFIT_COUNT):
            system = parameterization.build_system(data)
            _check_templates_are_independent(system, problem)
            cov = np.linalg.inv(system.templates.T @ system.templates)
            rates = parameterization.centers + cov @ system.templates.T @ system.residuals
            errors = np.sqrt(np.diag(cov))
            # A positive center keeps the background's systematics and statistics defined.
            parameterization = cls(problem, np.maximum(rates, errors), errors)
            _check_errors(problem, rates, errors)
            _check_control_bins_have_data(system, problem, data)
        return parameterization

    @property
    def source_names(self) -> list[str]:
        """The source of uncertainty of each rate: the background's name, unless that is taken."""
        problem, names = self.nominal_problem, []
        used_names = {*STATISTICAL_SOURCES, *(item.name for item in problem.systematics)}
        for name in problem.free_rates:
            while name in used_names:
                name += " rate"
            used_names.add(name)
            names.append(name)
        return names

    def scale_backgrounds(self) -> Problem:
        """Return the problem with the backgrounds at `centers`, and without free rates."""
        problem = self.nominal_problem
        backgrounds = dict(problem.backgrounds)
        for name, center in zip(problem.free_rates, self.centers, strict=True):
            backgrounds[name] = replace(
                backgrounds[name],
                values=backgrounds[name].values * center,
                variances=backgrounds[name].variances * center**2,
            )
        factors = dict(zip(problem.free_rates, self.centers, strict=True))

        def scale_variation(variation: Variation) -> Variation:
            varied, noise = variation.backgrounds.items(), variation.background_variances.items()
            return replace(
                variation,
                backgrounds={name: values * factors.get(name, 1) for name, values in varied},
                background_variances={
                    name: variances * factors.get(name, 1) ** 2 for name, variances in noise
                },
            )

        systematics = tuple(
            replace(systematic, variations=tuple(map(scale_variation, systematic.variations)))
            for systematic in problem.systematics
        )
        return replace(problem, backgrounds=backgrounds, systematics=systematics, free_rates=())

    def build_problem(self) -> Problem:
        """Return `scale_backgrounds`, with one unconstrained systematic for each rate."""
        problem, nominal = self.scale_backgrounds(), self.nominal_problem
        changes = self.steps[:, None] * nominal.free_rate_templates
        systematics = [
            FreeRate(
                source,
                None,
                (Variation(backgrounds={name: problem.backgrounds[name].values + change}),),
                constrain=True,
                center=center,
                step=step,
            )
            for source, name, change, center, step in zip(
                self.source_names,
                nominal.free_rates,
                changes,
                self.centers,
                self.steps,
                strict=True,
            )
        ]
        return replace(problem, systematics=(*problem.systematics, *systematics))

    def build_system(self, data: Dataset) -> ProfiledSystem:
        """Return the equations for the differences of the rates from `centers`."""
        problem = self.scale_backgrounds()
        truth = estimate_reference_truth(problem, data)
        return build_profiled_system(problem, data, truth, self.nominal_problem.free_rate_templates)


def scale_to_fitted_rates(problem: Problem, data: Dataset) -> Problem:
    """Return `problem` with each free background normalized to `data`. Its rate stays free."""
    if not problem.free_rates:
        return problem
    scaled = RateParameterization.from_prefit(problem, data).scale_backgrounds()
    return replace(scaled, free_rates=problem.free_rates)


def _check_templates_are_independent(system: ProfiledSystem, problem: Problem) -> None:
    _, singular_values, directions = np.linalg.svd(system.templates / system.template_norms, False)
    if system.ndf >= 0 and singular_values[-1] > MIN_INDEPENDENT_FRACTION:
        return
    fractions = np.linalg.norm(system.templates, axis=0) / system.template_norms
    if fractions.min() <= MIN_INDEPENDENT_FRACTION:
        name = problem.free_rates[int(fractions.argmin())]
        cause = f"the free rate {name!r}: the signal can take its shape in every measured bin"
    else:
        weights = np.abs(directions[-1])
        names = [
            name
            for name, weight in zip(problem.free_rates, weights, strict=True)
            if weight > MIN_DIRECTION_WEIGHT
        ]
        cause = f"the free rates {names}: their shapes do not differ enough to separate them"
    raise _create_undetermined_error(cause)


def _check_errors(problem: Problem, rates: Array, errors: Array) -> None:
    for name, rate, error in zip(problem.free_rates, rates, errors, strict=True):
        if error > MAX_RELATIVE_ERROR * max(rate, 1):
            raise _create_undetermined_error(
                f"the free rate {name!r}: its error is {error:.3g} times the nominal background, "
                "which is too small or too similar to the signal or to another free background"
            )


def _check_control_bins_have_data(system: ProfiledSystem, problem: Problem, data: Dataset) -> None:
    """Refuse a rate that empty bins dominate: their likelihood rises without limit as it falls."""
    is_control_bin = problem.likelihood_bin_mask & ~problem.measured_bin_mask
    event_weights = compute_event_weights(data.values, data.variances)
    for name, column in zip(problem.free_rates, system.templates.T, strict=True):
        expected = problem.backgrounds[name].values * is_control_bin / event_weights
        other_information = np.sum(np.delete(column, np.flatnonzero(expected)) ** 2)
        if not data.values[expected > 0].any() and expected.sum() ** 2 > other_information:
            raise _create_undetermined_error(
                f"the free rate {name!r}: its control region has no data, which gives only an "
                "upper limit"
            )


def _create_undetermined_error(cause: str) -> InputError:
    return InputError(
        f"The data cannot determine {cause}. Add a control region or finer measured bins, or "
        "replace the entry of free_rates by a constraint, Systematic(name, scale={background: x})."
    )
