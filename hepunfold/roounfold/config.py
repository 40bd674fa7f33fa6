"""The inputs and settings that all algorithms have, and their validation."""

from dataclasses import dataclass

import numpy as np

from hepunfold.errors import InputError, warn
from hepunfold.linalg import safe_divide
from hepunfold.problem import Dataset
from hepunfold.response import MigrationCounts
from hepunfold.roounfold.arguments import is_null
from hepunfold.roounfold.response import RooUnfoldResponse
from hepunfold.typing import Array, HistogramLike

DEFAULT_TOY_COUNT = 50  # RooUnfold's default
# A smaller fraction of the simulated measured entries biases the result negligibly.
OUT_OF_RANGE_WARNING_FRACTION = 1e-3
# Fakes below this fraction of a measured bin are the rounding of float32 histograms.
MIN_FAKE_FRACTION = 1e-4

# The arguments of `IncludeSystematics`; any other value includes both sources.
DATA_ERRORS_ONLY, SIMULATION_ERRORS_ONLY = 0, 2


@dataclass(frozen=True, eq=False)
class UnfoldingConfig:
    """The values of the setters of `RooUnfold`. Vectors are in the layouts of `response`.

    Attributes
    ----------
    response, simulation
        A copy of the response, and its contents at the time of `SetResponse`.
    data_values, data_variances, data_cov
        The data. A covariance takes precedence over the variances.
    use_pyroot
        Whether the data were a PyROOT object, so that the outputs are too.
    background, truth
        The vectors of `SetBkg` and `SetTruth`.
    systematics
        The argument of `IncludeSystematics`.
    """

    response: RooUnfoldResponse | None = None
    simulation: MigrationCounts | None = None
    data_values: Array | None = None
    data_variances: Array | None = None
    data_cov: Array | None = None
    use_pyroot: bool | None = None
    background: Array | None = None
    truth: Array | None = None
    systematics: int = DATA_ERRORS_ONLY
    toy_count: int = DEFAULT_TOY_COUNT
    seed: int = 0

    def get_response(self) -> RooUnfoldResponse:
        """Return `response`, which must be set."""
        return require_input(self.response, "response", "SetResponse")

    def get_simulation(self) -> MigrationCounts:
        """Return `simulation`, which must be set."""
        return require_input(self.simulation, "response", "SetResponse")

    def read_vector(self, source: HistogramLike | None, role: str, side: str) -> Array | None:
        """Return the values of `source` on the "measured" or "truth" `side`; None for null."""
        response = self.get_response()
        layout = response.truth_layout if side == "truth" else response.measured_layout
        return None if is_null(source) else layout.read_vectors(source, role, side)[0]

    def resolve_truth(self, source: HistogramLike | None) -> Array:
        """Return the truth vector of `source`, or else of `SetTruth`, or else the simulated one."""
        truth = self.read_vector(source, "truth", "truth")
        if truth is not None:
            return truth
        return self.get_simulation().truth if self.truth is None else self.truth

    def build_dataset(self, requires_errors: bool) -> Dataset:
        """Return the data, after checking their size and, if `requires_errors`, their errors."""
        values = require_input(self.data_values, "data", "SetMeasured")
        bin_count = self.get_simulation().measured.size
        if values.size != bin_count:
            raise InputError(
                f"The data have {values.size} bins, but the response that was set after them has "
                f"{bin_count} measured bins. Call SetMeasured."
            )
        variances = require_input(self.data_variances, "data", "SetMeasured")
        if self.data_cov is not None:
            variances = np.diag(self.data_cov)
        if variances.shape != values.shape:
            raise InputError(
                f"The data have {values.size} bins, but their errors have the shape "
                f"{variances.shape}. Call SetMeasured or SetMeasuredCov."
            )
        max_variance = variances.max()  # NaN if a histogram lost its squared weights
        if not (max_variance > 0 or (max_variance == 0 and not requires_errors)):
            raise InputError(
                "The data are empty, or their errors are zero or unknown. Fill them with the "
                "squared weights stored, or call SetMeasuredCov."
            )
        return Dataset(values, variances, self.data_cov)


def require_input[Value](value: Value | None, name: str, setter: str) -> Value:
    """Return `value`; if it is None, raise an `InputError` that names its `setter`."""
    if value is None:
        raise InputError(f"This unfolding has no {name} yet. Call {setter}.")
    return value


def warn_about_zero_errors(config: UnfoldingConfig) -> None:
    """Warn if the data have neither variances nor a covariance."""
    variances = require_input(config.data_variances, "data", "SetMeasured")
    if config.data_cov is None and not variances.any():
        warn("The data are empty or have errors of zero, so the result has no errors either.")


def warn_about_out_of_range_counts(simulation: MigrationCounts) -> None:
    """Warn if measured entries from outside the truth range would bias the result."""
    fraction = safe_divide(np.sum(simulation.out_of_range_counts), simulation.measured.sum())
    if fraction > OUT_OF_RANGE_WARNING_FRACTION:
        warn(
            f"{fraction:.1%} of the simulated measured entries come from outside the truth "
            "range, and as in RooUnfold nothing corrects for them. Call UseOverflow(), fill "
            "them with Fake, or use hu.Response."
        )


def warn_about_corrected_fakes(simulation: MigrationCounts, class_name: str) -> None:
    """Warn if there are fakes, for an algorithm that ignores them by default in RooUnfold 3."""
    if np.any(np.abs(simulation.fakes) > MIN_FAKE_FRACTION * np.abs(simulation.measured)):
        fraction = safe_divide(simulation.fakes.sum(), simulation.measured.sum())
        warn(
            f"{class_name} corrects for the fakes, {fraction:.1%} of the simulation, "
            "which RooUnfold 3 would ignore. Pass handleFakes=True to confirm, or "
            "handleFakes=False to reproduce RooUnfold's result."
        )
