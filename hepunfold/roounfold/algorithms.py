"""RooUnfold's algorithm classes, each as a native method with its options."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.errors import InputError, check_choice, warn
from hepunfold.response import MigrationCounts
from hepunfold.result import Estimate
from hepunfold.roounfold.base import RooUnfold, ScanRange
from hepunfold.roounfold.config import warn_about_corrected_fakes
from hepunfold.roounfold.constants import TUnfold
from hepunfold.roounfold.converters import (
    Converter,
    GraphOutput,
    HistogramOutput,
    MatrixOutput,
    VectorOutput,
)
from hepunfold.roounfold.named import NAME_KEYWORDS
from hepunfold.roounfold.response import ResponseLike
from hepunfold.roounfold.vector_layout import VectorLayout
from hepunfold.typing import Array, HistogramLike

RADIAL_KERNEL = 1  # RooUnfoldGP's code for the squared-exponential kernel
PENALTY_BY_MODE = {
    TUnfold.kRegModeNone: "size",  # with tau = 0
    TUnfold.kRegModeSize: "size",
    TUnfold.kRegModeDerivative: "derivative",
    TUnfold.kRegModeCurvature: "curvature",
}


class _OptionalFakesAlgorithm(RooUnfold):
    """An algorithm that ignores fakes by default in RooUnfold 3.

    Here it ignores them only with ``handleFakes=False``; None corrects for them with a warning.
    """

    def HandleFakes(self, handle: bool = True) -> None:
        """Correct for the fakes, or ignore them."""
        self._update_parameters(handleFakes=bool(handle))

    def _build_simulation(self) -> MigrationCounts:
        simulation = super()._build_simulation()
        if self._parameters["handleFakes"] in (None, True):
            return simulation
        return simulation.replace_components(
            fakes=0.0, out_of_range_counts=simulation.out_of_range_counts + simulation.fakes
        )

    def _warn_about_inputs(self) -> None:
        super()._warn_about_inputs()
        if self._parameters["handleFakes"] is None:
            warn_about_corrected_fakes(self._config.get_simulation(), type(self).__name__)


class _IterativeAlgorithm(RooUnfold):
    """An algorithm whose regularization parameter is the number of iterations."""

    def SetIterations(self, niter: int) -> None:
        """Set the number of iterations."""
        self.SetRegParm(niter)

    def GetIterations(self) -> float:
        """Return the number of iterations."""
        return self.GetRegParm()

    SetNIter, GetNIter = SetIterations, GetIterations


class RooUnfoldBayes(_IterativeAlgorithm, _OptionalFakesAlgorithm, algorithm=RooUnfold.kBayes):
    """``RooUnfoldBayes(response, data, niter=4, smoothit=False, handleFakes=True)``."""

    METHOD = "ibu"
    FAKE_MODEL = "bin"
    REQUIRES_DATA_ERRORS = False
    PARAMETERS: ClassVar[Mapping[str, object]] = {
        "niter": 4,
        "smoothit": False,
        "handleFakes": None,
    }
    SCAN_RANGE = ScanRange(minimum=1, maximum=15, step=1, default=4)

    def SetSmoothing(self, smoothit: bool = True) -> None:
        """Smooth the spectrum between iterations."""
        self._update_parameters(smoothit=smoothit)

    def GetSmoothing(self) -> bool:
        """Return True if the spectrum is smoothed between iterations."""
        return bool(self._parameters["smoothit"])

    def SetPriors(self, prior: HistogramLike | None) -> None:
        """Start the iteration from `prior` instead of the simulated truth."""
        self._update_parameters(prior=self._config.read_vector(prior, "prior", "truth"))

    def UnfoldingMatrix(self) -> MatrixOutput:
        """Return the matrix of the last iteration, [truth][measured]."""
        estimator: Any = self._get_solver().build_unfolder().estimator
        return self.converter.to_matrix(estimator.compute_unfolding_matrix(self._build_dataset()))

    def _get_method_options(self) -> dict[str, object]:
        smoothing, axis_count = self.GetSmoothing(), self.response().GetDimensionTruth()
        if smoothing and axis_count > 1:
            smoothing = False
            warn(f"Smoothing needs one truth axis, not {axis_count}, so it is ignored.")
        return super()._get_method_options() | {
            "iterations": self._parameters["niter"],
            "smoothing": smoothing,
            "prior": self._parameters.get("prior"),
        }

    def _get_estimate(self, with_errors: bool = True) -> Estimate:
        if self._parameters["niter"] != 0:
            return super()._get_estimate(with_errors)
        warn("With no iterations the result is 0 in every bin, as in RooUnfold. Use niter >= 1.")
        bin_count = self.response().truth_layout.size
        zero_cov = np.zeros((bin_count, bin_count))
        return Estimate(np.zeros(bin_count), {"data": zero_cov, "response": zero_cov})

    def _build_simulation(self) -> MigrationCounts:
        simulation, truth = super()._build_simulation(), self._config.truth
        if truth is None:
            return simulation
        return simulation.replace_components(misses=truth - simulation.matched_truth)


class RooUnfoldInvert(RooUnfold, algorithm=RooUnfold.kInvert):
    """``RooUnfoldInvert(response, data)``: the unweighted pseudo-inverse."""

    METHOD = "invert"
    REQUIRES_DATA_ERRORS = False

    def _get_method_options(self) -> dict[str, object]:
        return super()._get_method_options() | {"weighted": False}


class RooUnfoldBinByBin(RooUnfold, algorithm=RooUnfold.kBinByBin):
    """``RooUnfoldBinByBin(response, data)``: bin-by-bin correction factors."""

    METHOD = "bin_by_bin"
    REQUIRES_DATA_ERRORS = False
    CORRECTS_OUT_OF_RANGE = True


class _NoUnfolding(RooUnfoldBinByBin, algorithm=RooUnfold.kNone):
    """Copies each measured bin to the truth bin with the same index."""

    def _build_simulation(self) -> MigrationCounts:
        response = self.response()
        measured_size, truth_size = response.measured_layout.size, response.truth_layout.size
        if measured_size != truth_size:
            raise InputError(
                f"kNone needs as many measured as truth bins, not {measured_size} and {truth_size}."
            )
        return MigrationCounts.from_components(np.eye(truth_size), count_variances=0.0)


@dataclass(frozen=True, eq=False)
class SvdDecomposition:
    """The result of `RooUnfoldSvd.Impl`, with the modes in descending order of singular value."""

    amplitudes: Array
    singular_values: Array
    converter: Converter

    def GetD(self) -> HistogramOutput:
        """Return ``|d|``: the magnitude of the data in each mode, in units of its error."""
        layout = VectorLayout((Axis.from_size(self.amplitudes.size),))
        histogram = layout.build_histogram(self.amplitudes, np.zeros_like(self.amplitudes))
        return self.converter.to_histogram(histogram, "dd", "|d|")

    def GetSV(self) -> VectorOutput:
        """Return the singular values."""
        return self.converter.to_vector(self.singular_values)


class RooUnfoldSvd(_OptionalFakesAlgorithm, algorithm=RooUnfold.kSVD):
    """``RooUnfoldSvd(response, data, kreg=0, ntoyssvd)``; kreg=0 means half the truth bins."""

    METHOD = "svd"
    PARAMETERS: ClassVar[Mapping[str, object]] = {"kreg": 0, "ntoyssvd": None, "handleFakes": None}

    def SetKterm(self, kreg: int) -> None:
        """Set the rank of the singular value that determines the regularization."""
        self.SetRegParm(kreg)

    def GetKterm(self) -> int:
        """Return the rank of the singular value that determines the regularization."""
        return self._parameters["kreg"] or max(self.response().truth_layout.size // 2, 1)

    GetRegParm = GetKterm

    def Impl(self) -> SvdDecomposition:
        """Return the decomposition, whose `GetD` is the usual guide to the choice of kreg."""
        # The native method reports the decomposition when it selects k itself.
        unfolder = self._get_solver().build_unfolder(k=None, errors=None)
        diagnostics = unfolder.estimator.unfold(self._build_dataset()).diagnostics
        bin_count = self.response().truth_layout.size
        amplitudes, singular_values = (
            np.pad(diagnostics[key], (0, bin_count - len(diagnostics[key])))
            for key in ("amplitudes", "singular_values")
        )
        return SvdDecomposition(amplitudes, singular_values, self.converter)

    def _get_method_options(self) -> dict[str, object]:
        return super()._get_method_options() | {"k": self.GetKterm()}

    def _get_scan_range(self) -> ScanRange:
        bin_count = self.response().GetNbinsMeasured()
        return ScanRange(minimum=0, maximum=bin_count, step=1, default=bin_count // 2)

    def _build_truth_binning(self) -> Binning:
        # RooUnfold penalizes the curvature along the flat index, in any number of dimensions.
        return self.response().truth_layout.to_index_binning()


class RooUnfoldIds(_IterativeAlgorithm, algorithm=RooUnfold.kIDS):
    """``RooUnfoldIds(response, data, niter=1)``: iterative, dynamically stabilized unfolding."""

    METHOD = "ids"
    FAKE_MODEL = "bin"
    CORRECTS_OUT_OF_RANGE = True
    PARAMETERS: ClassVar[Mapping[str, object]] = {"niter": 1}

    def SetLambdaL(self, value: float) -> None:
        """Set the lambda of the first unfolding."""
        self._update_parameters(lambda_l=value)

    def SetLambdaU(self, value: float) -> None:
        """Set the lambda of the later unfoldings."""
        self._update_parameters(lambda_u=value)

    def SetLambdaM(self, value: float) -> None:
        """Set the lambda of the reweighting."""
        self._update_parameters(lambda_m=value)

    def SetLambdaS(self, value: float) -> None:
        """Set the lambda of the subtraction."""
        self._update_parameters(lambda_s=value)

    def _get_method_options(self) -> dict[str, object]:
        parameters = self._parameters
        lambdas = {name: value for name, value in parameters.items() if name.startswith("lambda_")}
        return super()._get_method_options() | lambdas | {"iterations": parameters["niter"]}


class RooUnfoldGP(RooUnfold, algorithm=RooUnfold.kGP):
    """``RooUnfoldGP(response, data, kernel=1)``; only the radial kernel, 1, is implemented."""

    METHOD = "gp"
    PARAMETERS: ClassVar[Mapping[str, object]] = {"kernel": RADIAL_KERNEL}

    def _get_method_options(self) -> dict[str, object]:
        check_choice("kernel", self._parameters["kernel"], [RADIAL_KERNEL])
        return super()._get_method_options() | {"relative": False, "weighted": False}


class RooUnfoldTUnfold(_OptionalFakesAlgorithm, algorithm=RooUnfold.kTUnfold):
    """``RooUnfoldTUnfold(response, data, [tau,] mode=2, handleFakes=True)``.

    Without tau, an L-curve scan selects it. As in C++, an integer in the position of tau is the
    mode, unless a mode follows.
    """

    METHOD = "tikhonov"
    RESPONSE_ERRORS = "full"
    PARAMETERS: ClassVar[Mapping[str, object]] = {
        "tau": None,
        "mode": TUnfold.kRegModeDerivative,
        "handleFakes": None,
    }
    SCAN_RANGE = ScanRange(minimum=0, maximum=1, step=0.01, default=2)

    def __init__(
        self,
        response: ResponseLike | RooUnfold | None = None,
        data: HistogramLike | None = None,
        *arguments: object,
        **keywords: object,
    ) -> None:
        first, second, *_ = (*arguments, None, None)
        has_later_mode = _is_integer(second) or "mode" in keywords or "reg" in keywords
        if _is_integer(first) and not has_later_mode:
            arguments = None, *arguments
        super().__init__(response, data, *arguments, **keywords)

    def FixTau(self, tau: float) -> None:
        """Set tau."""
        self._update_parameters(tau=tau)

    def OptimiseTau(self) -> None:
        """Select tau by an L-curve scan."""
        self._update_parameters(tau=None)

    def GetTau(self) -> float:
        """Return tau, which runs the scan if tau is not fixed."""
        tau = self._parameters["tau"]
        return self._get_estimate(with_errors=False).diagnostics["tau"] if tau is None else tau

    GetRegParm = GetTau

    def SetRegMethod(self, mode: int) -> None:
        """Penalize nothing (0), the size (1), the derivative (2) or the curvature (3)."""
        self._update_parameters(mode=mode)

    def GetRegMethod(self) -> int:
        """Return the regularization mode."""
        return self._parameters["mode"]

    def GetLCurve(self) -> GraphOutput | None:
        """Return log10 of the chi-square and of the penalty along the scan, or None without one."""
        scan = self._get_estimate(with_errors=False).diagnostics.get("scan")
        return self.converter.to_graph(scan["x"], scan["y"]) if scan else None

    def _get_method_options(self) -> dict[str, object]:
        mode = int(self._parameters["mode"])
        check_choice("mode", mode, PENALTY_BY_MODE)
        return super()._get_method_options() | {
            "tau": 0.0 if mode == TUnfold.kRegModeNone else self._parameters["tau"],
            "penalty": PENALTY_BY_MODE[mode],
            "scan": "l_curve",
            "bias": None,
            "area": True,
        }


class RooUnfoldPoisson(_OptionalFakesAlgorithm, algorithm=RooUnfold.kPoisson):
    """``RooUnfoldPoisson(response, data, tau=1e-30)``: the regularized likelihood fit."""

    METHOD = "profile"
    IS_CLASSICAL = False
    PARAMETERS: ClassVar[Mapping[str, object]] = {"tau": 1e-30, "handleFakes": None}
    SCAN_RANGE = ScanRange(minimum=1, maximum=2, step=0.01, default=2)

    def _get_method_options(self) -> dict[str, object]:
        tau = self._parameters["tau"]
        is_unregularized = tau == self.PARAMETERS["tau"]
        return super()._get_method_options() | {"tau": 0.0 if is_unregularized else tau}


class RooUnfoldNPU(RooUnfold, algorithm=RooUnfold.kNPU):
    """``RooUnfoldNPU(response, data, **options)``: neural posterior unfolding.

    `options` are those of the method "npu", and `result` has the samples. RooUnfold has no such
    algorithm to reproduce, so entries from outside the truth range are fakes, as in `Response`.
    """

    METHOD = "npu"
    IS_CLASSICAL = False
    FAKE_MODEL = "share"
    RESPONSE_ERRORS = "full"
    CORRECTS_OUT_OF_RANGE = True

    def __init__(
        self,
        response: ResponseLike | RooUnfold | None = None,
        data: HistogramLike | None = None,
        *names: str,
        **options: object,
    ) -> None:
        name_keywords = {key: options.pop(key) for key in NAME_KEYWORDS if key in options}
        super().__init__(response, data, *names, **name_keywords)
        if "seed" in options:
            self._update_config(seed=options.pop("seed"))
        self._update_parameters(options=self._get_method_options() | options)

    def _get_method_options(self) -> dict[str, object]:
        return self._parameters.get("options", {})

    def _build_simulation(self) -> MigrationCounts:
        simulation = super()._build_simulation()
        fake_variances = simulation.fake_variances
        if not self.Overflow():
            truth_flow_variances = self.response().histograms.migration.variances[1:-1, [0, -1]]
            fake_variances = fake_variances + truth_flow_variances.sum(axis=1)
        return simulation.replace_components(
            fakes=simulation.fakes + simulation.out_of_range_counts,
            fake_variances=fake_variances,
            out_of_range_counts=0.0,
        )


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
