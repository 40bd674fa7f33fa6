"""The cost that Minuit minimizes: -2 ln L of the model's parameters, with all others profiled.

Minuit's time grows with the square of its number of parameters, and the statistics of a simulation
add one for each measured bin. Newton's method therefore profiles the *inner* parameters, which are
theta followed by any fitted yields of fakes.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hepunfold.likelihood.elimination import InverseHessian, eliminate_statistics
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.parameters import ParameterKind
from hepunfold.likelihood.secant_updates import SecantUpdates
from hepunfold.linalg import factorize_inverse
from hepunfold.matrices import multiply_vectors
from hepunfold.parameter_fit.truth_model import TruthModel
from hepunfold.typing import Array

DECREMENT_TOLERANCE = 1e-10  # the remaining decrease of the cost, far below the steps of HESSE
MAX_CONVERGED_DECREMENT = 1e-4  # rounding can prevent a smaller one if the cost is large
MAX_ITERATIONS, MAX_HALVINGS = 50, 20
HESSIAN_UPDATE_PERIOD = 6  # in iterations; near the minimum, fewer suffice with any Hessian
ARMIJO_FRACTION = 0.1  # of the decrease of the cost that its slope predicts
COST_RTOL = 1e-12  # a smaller change of the cost is a rounding error
INVALID_COST = 1e30  # where the model is not finite; Minuit's line search needs a number


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The likelihood at one spectrum, and one value of the inner parameters."""

    posterior: LogPosterior
    fitted_bins: Array
    inner_values: Array

    @cached_property
    def theta(self) -> Array:
        """The nuisance parameters."""
        return self.inner_values[: self.posterior.parameters.nuisance_count]

    @cached_property
    def yields(self) -> Array:
        """The fitted truth bins, followed by the yields of fakes."""
        return np.concatenate([self.fitted_bins, self.inner_values[self.theta.size :]])

    @cached_property
    def signal_factors(self) -> Array:
        """The factor kappa on the folded signal."""
        return self.posterior.model.compute_signal_factors(self.theta)

    @cached_property
    def expected(self) -> Array:
        """The expected counts in the measured bins of the likelihood."""
        return self.posterior.model.compute_expected(self.theta, self.yields, self.signal_factors)

    @cached_property
    def mean(self) -> Array:
        """`expected` in the standard units of the likelihood."""
        return self.posterior.likelihood.standardize(self.expected)

    @cached_property
    def cost(self) -> float:
        """``-2 ln(L / L_saturated)``, including the constraints."""
        constraint = self.theta**2 @ self.posterior.parameters.nuisance_precisions
        return float(constraint - 2 * self.posterior.likelihood.compute_log_likelihood(self.mean))

    @cached_property
    def gradients(self) -> tuple[Array, Array]:
        """The gradient of ln L for the inner parameters, and that for the fitted bins."""
        posterior, likelihood = self.posterior, self.posterior.likelihood
        weights = likelihood.unstandardize_gradient(likelihood.compute_score(self.mean))
        gradient = posterior.model.compute_vjp(
            self.theta, self.yields, self.signal_factors, weights
        )
        bins = slice(self.theta.size, self.theta.size + self.fitted_bins.size)
        wrt_theta = gradient[: bins.start] - posterior.parameters.nuisance_precisions * self.theta
        return np.concatenate([wrt_theta, gradient[bins.stop :]]), gradient[bins]

    def compute_inverse_information(self, derivatives: Array) -> InverseHessian:
        """Invert the Fisher information of the inner parameters, followed by those of the model.

        `derivatives` are those of the fitted bins, as [parameter of the model, bin].
        """
        model, likelihood = self.posterior.model, self.posterior.likelihood
        fake_count = self.yields.size - self.fitted_bins.size
        directions = np.vstack(
            [
                np.eye(fake_count, self.yields.size, self.fitted_bins.size),
                np.pad(derivatives, [(0, 0), (0, fake_count)]),
                self.yields,
            ]
        )
        projected = replace(self.posterior, model=_project_yields(model, directions))
        coefficients = np.eye(len(directions))[-1]
        jacobian = projected.model.compute_jacobian(self.theta, coefficients)[:, :-1]
        elimination = eliminate_statistics(
            _Point(projected, self.theta[None], coefficients[None]),
            likelihood.standardize_jacobian(jacobian),
            replace(likelihood, observed=self.mean.clip(0)).compute_information(self.mean),
        )
        precisions = projected.parameters.retained.constraint_precisions[:-1]
        information = elimination.compute_information() + np.diag(precisions)
        return InverseHessian(factorize_inverse(information), elimination)


class _Point(NamedTuple):
    posterior: LogPosterior
    theta: Array
    truth: Array


def _project_yields(model: Model, directions: Array) -> Model:
    """Return the model whose yield parameters are the coefficients of `directions[row, yield]`.

    Its Jacobian has no column for each truth bin, so it is small for a response of any size.
    """
    parameters, count = model.parameters, len(directions)
    nuisances = parameters.nuisance_slice
    projected_parameters = replace(
        parameters,
        names=parameters.names[nuisances] + ("",) * count,
        kinds=np.append(parameters.kinds[nuisances], [ParameterKind.TRUTH_BIN] * count),
        lower=np.append(parameters.lower[nuisances], np.full(count, -np.inf)),
        upper=np.append(parameters.upper[nuisances], np.full(count, np.inf)),
        constraint_precisions=np.append(parameters.nuisance_precisions, np.zeros(count)),
        index_by_truth_bin=parameters.nuisance_count + np.arange(count),
    )
    response = multiply_vectors(model.response, directions).T
    return replace(model, parameters=projected_parameters, response=response)


class _Profile(NamedTuple):
    """The minimum for one spectrum, and the latest inverse Hessian of the inner parameters."""

    evaluation: Evaluation
    inverse_hessian: InverseHessian | None
    decrement: float  # the decrease of the cost that one more step would give


@dataclass(eq=False)
class ProfiledCost:
    """A function of the parameters of `model`. Each profile starts from the lowest one so far.

    Attributes
    ----------
    steps, scales
        For each parameter, the step for the derivatives of `model`, and an approximate error.
    """

    posterior: LogPosterior
    model: TruthModel
    steps: Array
    scales: Array
    _lowest: _Profile | None = None
    _latest: dict[bytes, _Profile | None] = field(default_factory=dict)

    def __call__(self, values: Array) -> float:
        """Return ``-2 ln(L / L_saturated)``."""
        profile = self._find_profile(values)
        if profile is None:
            return INVALID_COST
        # Removing the last decrement makes the cost smooth enough for the small steps of HESSE.
        return profile.evaluation.cost - min(DECREMENT_TOLERANCE, profile.decrement)

    @np.errstate(all="ignore")
    def compute_gradient(self, values: Array) -> Array:
        """Return the gradient, which is the partial one at the minimum of the inner parameters."""
        gradient, values = np.zeros(len(values)), np.asarray(values)
        if profile := self._find_profile(values):
            derivatives = self.model.compute_derivatives(values, self.steps)
            gradient[~self.model.is_fixed] = -2 * derivatives @ profile.evaluation.gradients[1]
        return np.nan_to_num(gradient)

    def find_minimum(self, values: Array) -> Evaluation | None:
        """Return the profiled point for `values`, or None if it was not found."""
        profile = self._find_profile(values)
        return (
            profile.evaluation if profile and profile.decrement < MAX_CONVERGED_DECREMENT else None
        )

    def evaluate_start(self, values: Array) -> Evaluation:
        """Return the point at `values` with theta = 0 and the expected yields of fakes."""
        fitted_bins = self.model.compute_fitted_bins(values)
        theta = np.zeros(self.posterior.parameters.nuisance_count)
        fake_yields = self.posterior.prior.scale[fitted_bins.size :]
        return Evaluation(self.posterior, fitted_bins, np.append(theta, fake_yields))

    def _find_profile(self, values: Array) -> _Profile | None:
        key = np.asarray(values, dtype=float).tobytes()
        if key not in self._latest:
            lowest, start = self._lowest, self.evaluate_start(values)
            if lowest:
                start = replace(start, inner_values=lowest.evaluation.inner_values)
            inverse_hessian = lowest.inverse_hessian if lowest else None
            profile = _minimize_inner_parameters(start, inverse_hessian)
            if profile and not (lowest and lowest.evaluation.cost <= profile.evaluation.cost):
                self._lowest = profile
            self._latest = {key: profile}
        return self._latest[key]


@np.errstate(all="ignore")  # a trial point may overflow, and is then rejected
def _minimize_inner_parameters(
    point: Evaluation, inverse_hessian: InverseHessian | None
) -> _Profile | None:
    """Take quasi-Newton steps from `point`. Return None if its cost is not finite."""
    if not point.cost < INVALID_COST:
        return None
    if not point.inner_values.size:
        return _Profile(point, None, 0.0)
    updates, decrement = SecantUpdates(), np.inf
    for iteration in range(1, MAX_ITERATIONS):
        if inverse_hessian is None or iteration % HESSIAN_UPDATE_PERIOD == 0:
            try:
                no_derivatives = np.zeros((0, point.fitted_bins.size))
                inverse_hessian = point.compute_inverse_information(no_derivatives)
            except np.linalg.LinAlgError:
                break
            updates = SecantUpdates()
        gradient = point.gradients[0][None]
        ((step,),) = updates.solve(lambda rows, cov=inverse_hessian: [rows[0] @ cov], [gradient])  # type: ignore[misc]
        decrement = float(step @ gradient[0])
        if not decrement > DECREMENT_TOLERANCE:
            break
        if trial := _search_line(point, step, decrement):
            step = trial.inner_values - point.inner_values
            updates, point = updates.append_pair(step[None], gradient - trial.gradients[0]), trial
        elif iteration % HESSIAN_UPDATE_PERIOD and decrement > MAX_CONVERGED_DECREMENT:
            inverse_hessian = None
        else:
            break
    return _Profile(point, inverse_hessian, decrement)


def _search_line(point: Evaluation, step: Array, decrement: float) -> Evaluation | None:
    """Halve `step` until the cost decreases sufficiently."""
    for fraction in 0.5 ** np.arange(MAX_HALVINGS):
        trial = replace(point, inner_values=point.inner_values + fraction * step)
        min_decrease = 2 * ARMIJO_FRACTION * fraction * decrement - COST_RTOL * (point.cost + 1)
        if point.cost - trial.cost >= min_decrease:
            return trial
    return None
