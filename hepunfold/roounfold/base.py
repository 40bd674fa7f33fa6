"""`RooUnfold`, the base class of the algorithms."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning import Binning
from hepunfold.errors import InputError, check_choice, check_count
from hepunfold.inputs import resolve_object
from hepunfold.inputs.covariance import read_covariance
from hepunfold.inputs.root_objects import is_pyroot_object
from hepunfold.linalg import compute_chi2, compute_matrix_power, safe_divide, split_covariance
from hepunfold.problem import Dataset
from hepunfold.response import MigrationCounts
from hepunfold.result import Estimate, Result
from hepunfold.roounfold.arguments import is_null, is_object_path, split_strings
from hepunfold.roounfold.config import (
    DATA_ERRORS_ONLY,
    DEFAULT_TOY_COUNT,
    SIMULATION_ERRORS_ONLY,
    UnfoldingConfig,
    require_input,
    warn_about_out_of_range_counts,
    warn_about_zero_errors,
)
from hepunfold.roounfold.constants import RooUnfolding
from hepunfold.roounfold.converters import (
    Converter,
    HistogramOutput,
    MatrixOutput,
    RootConverter,
    VectorOutput,
    append_element,
    create_converter,
    overwrite_vector,
)
from hepunfold.roounfold.named import NAME_KEYWORDS, TNamedMixin
from hepunfold.roounfold.response import ResponseLike, RooUnfoldResponse
from hepunfold.roounfold.solver import Solver
from hepunfold.roounfold.table import (
    format_comparison_table,
    parse_table_arguments,
    write_to_stream,
)
from hepunfold.roounfold.toys import MAX_TOY_COUNT, BiasStudy, check_toy_count, select_bin_or_mean
from hepunfold.typing import Array, HistogramLike, RootObject

UNSET_REGULARIZATION = -1e30  # RooUnfold's sentinel for an omitted argument of `New`
_PARAMETER_BY_CPP_KEYWORD = {"reg": "mode", "regparm": "tau"}


class ScanRange(NamedTuple):
    """The range of the regularization parameter that RooUnfold suggests for a scan."""

    minimum: float = 0
    maximum: float = 0
    step: float = 0
    default: float = 0


class RooUnfold(TNamedMixin, RooUnfolding):
    """The base of the algorithms, which take ``(response, data, parameters..., name, title)``.

    The unfolding runs when a result is first requested, and again after any setter. The argument
    `err` is ``kNoError`` (the square root of the values), ``kErrors`` or ``kCovariance``
    (propagated), or ``kErrorsToys`` or ``kCovToys``. An unconstrained bin has the value 0.
    """

    # A subclass configures the native `Unfolder` with these attributes and the methods at the end.
    METHOD: ClassVar[str]
    IS_CLASSICAL: ClassVar[bool] = True
    FAKE_MODEL: ClassVar[str] = "subtract"
    RESPONSE_ERRORS: ClassVar[str] = "cells"
    REQUIRES_DATA_ERRORS: ClassVar[bool] = True  # the unfolded values depend on them
    CORRECTS_OUT_OF_RANGE: ClassVar[bool] = False  # for entries from outside the truth range
    # The constructor's parameters with their defaults; the first is that of `SetRegParm`.
    PARAMETERS: ClassVar[Mapping[str, object]] = {}
    SCAN_RANGE: ClassVar[ScanRange] = ScanRange()

    _class_by_algorithm: ClassVar[dict[int, type[RooUnfold]]] = {}
    _algorithm: ClassVar[int]
    _toy_index = 0  # counts the toys of `RunToy`, so that each call draws a new one
    _solver: Solver | None
    _bias_study: BiasStudy | None

    def __init_subclass__(cls, algorithm: int | None = None) -> None:
        if algorithm is not None:
            cls._class_by_algorithm[algorithm], cls._algorithm = cls, algorithm

    def __init__(
        self,
        response: ResponseLike | RooUnfold | None = None,
        data: HistogramLike | None = None,
        *arguments: object,
        **keywords: object,
    ) -> None:
        self._last_error_treatment = self.kErrors  # the value of kDefault
        self._restore_defaults()
        options: dict[str, Any] = {
            _PARAMETER_BY_CPP_KEYWORD.get(key, key): value for key, value in keywords.items()
        }
        response, data = options.pop("res", response), options.pop("meas", data)
        if isinstance(response, RooUnfold):
            self._copy_state(response)
            return
        if isinstance(response, str) and not is_object_path(response):  # only a name and a title
            response, data, arguments = None, None, (response, data or "")
        values, strings = split_strings(arguments)
        names = {key: options.pop(key) for key in NAME_KEYWORDS if key in options}
        self._initialize_names(strings, names)
        self._bind_parameters(values, options)
        if response is not None:
            self.SetResponse(response)
        if data is not None:
            self.SetMeasured(data)

    @classmethod
    def New(
        cls, algorithm: int, response: ResponseLike, data: HistogramLike, *arguments: object
    ) -> RooUnfold:
        """Create an `algorithm` such as ``kBayes``; `arguments` are ``[regparm,] name, title``."""
        check_choice("algorithm", algorithm, sorted(cls._class_by_algorithm))
        names: list[Any] = list(arguments)
        regparm = names.pop(0) if names and not isinstance(names[0], str) else UNSET_REGULARIZATION
        unfolding = cls._class_by_algorithm[algorithm](response, data, *names)
        if regparm != UNSET_REGULARIZATION:
            unfolding.SetRegParm(regparm)
        return unfolding

    def Clone(self, name: str = "") -> Self:
        """Return an independent copy."""
        clone = copy.copy(self)
        clone.name = name or self.name
        clone._invalidate_results()
        return clone

    def Reset(self) -> None:
        """Remove the inputs and restore the default settings."""
        self._restore_defaults()

    def GetAlgorithm(self) -> int:
        """Return the constant of this algorithm, such as ``kBayes``."""
        return self._algorithm

    # Inputs

    def Setup(self, response: ResponseLike, data: HistogramLike) -> Self:
        """Set the response and the data."""
        self.SetResponse(response)
        self.SetMeasured(data)
        return self

    def SetResponse(self, response: ResponseLike, takeOwnership: bool = False) -> None:
        """Copy a response, which may be a C++ one from PyROOT, uproot or ``"file.root:key"``."""
        if isinstance(response, RooUnfoldResponse):
            clone = response.Clone()
        else:
            clone = RooUnfoldResponse(resolve_object(response))
        self._update_config(response=clone, simulation=clone.simulation)
        self.name, self.title = self.name or clone.name, self.title or f"Unfold {clone.title}"

    def SetMeasured(
        self, data: HistogramLike, errors: ArrayLike | RootObject | None = None
    ) -> None:
        """Copy the data: a histogram, or a vector with its errors or its covariance."""
        values, variances = self.response().measured_layout.read_vectors(
            data, "data", "measured", expected=self._config.get_simulation().measured
        )
        use_pyroot = is_pyroot_object(data)
        self._update_config(data_values=values, data_variances=variances, use_pyroot=use_pyroot)
        if errors is None:
            return
        if hasattr(errors, "GetNcols") or np.asarray(errors).ndim == 2:
            self.SetMeasuredCov(errors)
        else:
            self._update_config(data_variances=np.array(errors, dtype=float) ** 2)

    def SetMeasuredCov(self, cov: HistogramLike) -> None:
        """Set the covariance of the data, over the elements of the data vector."""
        self._update_config(data_cov=read_covariance(cov, self.response().measured_layout.size))

    def SetBkg(self, background: HistogramLike | None) -> None:
        """Add to the toys the variance of a background that was subtracted from the data."""
        values = self._config.read_vector(background, "background", "measured")
        self._update_config(background=values)

    def SetTruth(self, truth: HistogramLike | None) -> None:
        """Draw toys around this spectrum, folded. In Bayes, it also normalizes the response."""
        self._update_config(truth=self._config.read_vector(truth, "truth", "truth"))

    def response(self) -> RooUnfoldResponse:
        """Return this object's copy of the response."""
        return self._config.get_response()

    def Overflow(self) -> bool:
        """Return True if the vectors include the flow bins."""
        return self.response().UseOverflowStatus()

    def Vmeasured(self) -> VectorOutput:
        """Return the data as a vector."""
        return self.converter.to_vector(self._build_dataset().values)

    def Emeasured(self) -> VectorOutput:
        """Return the errors of the data."""
        return self.converter.to_vector(np.sqrt(self._build_dataset().variances))

    def Hmeasured(self) -> HistogramOutput:
        """Return the data as a histogram."""
        data = self._build_dataset()
        histogram = self.response().measured_layout.build_histogram(data.values, data.variances)
        return self.converter.to_histogram(histogram, "measured", "Measured")

    def GetMeasuredCov(self) -> MatrixOutput:
        """Return the covariance of the data."""
        data = self._build_dataset()
        return self.converter.to_matrix(np.diag(data.variances) if data.cov is None else data.cov)

    # Settings

    def SetRegParm(self, value: float) -> None:
        """Set the number of iterations, the term k or tau; ignored if there is none."""
        if self.PARAMETERS:
            name, default = next(iter(self.PARAMETERS.items()))
            is_integer = isinstance(default, int) and float(value).is_integer()
            self._update_parameters(**{name: int(value) if is_integer else value})

    def GetRegParm(self) -> float:
        """Return the parameter of `SetRegParm`, or -1 if there is none."""
        return self._parameters[next(iter(self.PARAMETERS))] if self.PARAMETERS else -1

    def GetMinParm(self) -> float:
        """Return the start of RooUnfold's scan of the regularization parameter."""
        return float(self._get_scan_range().minimum)

    def GetMaxParm(self) -> float:
        """Return the end of RooUnfold's scan of the regularization parameter."""
        return float(self._get_scan_range().maximum)

    def GetStepSizeParm(self) -> float:
        """Return the step of RooUnfold's scan of the regularization parameter."""
        return float(self._get_scan_range().step)

    def GetDefaultParm(self) -> float:
        """Return the regularization parameter that RooUnfold suggests."""
        return float(self._get_scan_range().default)

    def IncludeSystematics(self, dosys: int = 1) -> None:
        """Select the errors: 0 for the data's, 2 for the simulation's, any other value for both."""
        self._update_config(systematics=int(dosys))

    def SystematicsIncluded(self) -> int:
        """Return the argument of `IncludeSystematics`."""
        return self._config.systematics

    def SetNToys(self, toys: int) -> None:
        """Set the number of toys for ``kErrorsToys`` and ``kCovToys``."""
        check_toy_count(toys)
        self._update_config(toy_count=toys)

    def NToys(self) -> int:
        """Return the number of toys."""
        return self._config.toy_count

    def SetSeed(self, seed: int) -> None:
        """Set the seed of the toys, which do not use ROOT's generator."""
        self._update_config(seed=seed)
        self._toy_index = 0

    def SetVerbose(self, level: int) -> None:
        """Store the verbosity level, which has no effect."""
        self._verbosity = level

    def verbose(self) -> int:
        """Return the argument of `SetVerbose`."""
        return self._verbosity

    # Results

    @property
    def result(self) -> Result:
        """The native result, with its diagnostics. Its axes are in the order z, y, x."""
        return self._get_solver().get_result()

    def Vunfold(self) -> VectorOutput:
        """Return the unfolded spectrum as a vector."""
        return self.converter.to_vector(self._get_values())

    def Hunfold(self, err: int = RooUnfolding.kErrors) -> HistogramOutput:
        """Return the unfolded spectrum as a histogram."""
        variances = np.diag(self._get_covariance(err))
        histogram = self.response().truth_layout.build_histogram(self._get_values(), variances)
        return self.converter.to_histogram(histogram, "unfolded", self.title)

    def EunfoldV(self, err: int = RooUnfolding.kErrors) -> VectorOutput:
        """Return the errors as a vector."""
        return self.converter.to_vector(self._get_errors(err))

    def Eunfold(self, err: int = RooUnfolding.kCovariance) -> MatrixOutput:
        """Return the covariance."""
        return self.converter.to_matrix(self._get_covariance(err))

    def Wunfold(self, err: int = RooUnfolding.kCovariance) -> MatrixOutput:
        """Return the inverse of the covariance, or the pseudo-inverse if it is singular."""
        correlation, errors = split_covariance(self._get_covariance(err))
        precision = safe_divide(compute_matrix_power(correlation, -1), np.outer(errors, errors))
        return self.converter.to_matrix(precision)

    Vreco, Hreco, ErecoV = Vunfold, Hunfold, EunfoldV

    def Ereco(self, err: int = RooUnfolding.kCovariance) -> MatrixOutput:
        """Return `Eunfold`, where 3 selects the full toy covariance as in RooUnfold 2."""
        return self.Eunfold(self.kCovToy if err == self.kCovToy else err)

    def Wreco(self, err: int = RooUnfolding.kCovariance) -> MatrixOutput:
        """Return `Wunfold`, where 3 selects the full toy covariance as in RooUnfold 2."""
        return self.Wunfold(self.kCovToy if err == self.kCovToy else err)

    def Chi2(self, truth: HistogramLike | None, err: int = RooUnfolding.kCovariance) -> float:
        """Return the chi-square between the result and a truth histogram."""
        cov = self._get_covariance(err)
        return compute_chi2(self._get_values() - self._config.resolve_truth(truth), cov)[0]

    def PrintTable(self, *arguments: object) -> None:
        """Print a comparison with the truth. The arguments are ``[stream,] [truth,] [err]``."""
        stream, truth_source, err = parse_table_arguments(arguments)
        simulation, cov = self._config.get_simulation(), self._get_covariance(err)
        layout = self.response().truth_layout
        if is_null(truth_source):
            truth = layout.flatten_histogram(self.response().histograms.truth)
        else:
            truth = layout.read_vectors(truth_source, "truth", "truth")
        err = self._last_error_treatment
        table = format_comparison_table(
            simulation,
            Dataset(*truth),
            self._build_dataset(),
            self._get_values(),
            None if err == self.kNoError else cov,
            has_correlations=_has_correlations(err),
            first_bin_number=0 if self.Overflow() else 1,
        )
        write_to_stream(stream, table)

    # Toys

    def RunToy(self, x: VectorOutput | None = None, xe: VectorOutput | None = None) -> float | Self:
        """Unfold a new toy into the vectors `x` and `xe`, and return its chi-square.

        Without arguments, return an unfolding of the toy, as RooUnfold 2 does.
        """
        if x is None:
            return self._draw_toy()
        values, errors, chi2_values = self.compute_toys(1)
        for target, source in ((x, values[0]), (xe, errors[0])):
            if target is not None:
                overwrite_vector(target, source)
        return float(chi2_values[0])

    def RunToys(
        self,
        ntoys: int,
        vx: list[VectorOutput] | RootObject,
        vxe: list[VectorOutput] | RootObject,
        chi2: list[float] | RootObject,
    ) -> None:
        """Append each toy's values, errors and chi-square to three lists or ``std::vector``."""
        for values, errors, toy_chi2 in zip(*self.compute_toys(ntoys), strict=True):
            for target, vector in ((vx, values), (vxe, errors)):
                converter = self.converter if isinstance(target, list) else RootConverter()
                append_element(target, converter.to_vector(vector))
            append_element(chi2, float(toy_chi2))

    def compute_toys(
        self, toy_count: int, truth: HistogramLike | None = None
    ) -> tuple[Array, Array, Array]:
        """Return the values, the errors and the bin-by-bin chi-square to `truth` of new toys."""
        check_count("The number of toys", toy_count, 1, MAX_TOY_COUNT)
        truth_values = self._config.resolve_truth(truth)
        toys = (self._draw_toy() for _ in range(toy_count))
        results = [(toy._get_errors(self.kErrors), toy._get_values()) for toy in toys]
        errors, values = np.array(results).transpose(1, 0, 2)
        return values, errors, np.sum(safe_divide(values - truth_values, errors) ** 2, axis=1)

    def _draw_toy(self) -> Self:
        self._toy_index += 1
        rng = np.random.default_rng([self._config.seed, self._toy_index])
        toy = self.Clone()
        toy._config = self._get_solver().draw_toy_config(rng)
        toy._solver = toy._build_solver()  # does not repeat the warnings
        return toy

    # Bias and coverage

    def CalculateBias(
        self, ntoys: int = DEFAULT_TOY_COUNT, truth: HistogramLike | None = None
    ) -> None:
        """Unfold Poisson toys of a folded truth spectrum, for the biases and pulls."""
        truth_values = self._config.resolve_truth(truth)
        self._bias_study = self._get_solver().run_bias_study(truth_values, ntoys)

    CalculatePull = CalculateBias

    def Vbias(self) -> VectorOutput:
        """Return the mean of the toys minus the truth."""
        return self.converter.to_vector(self._get_bias_study().bias)

    def Ebias(self, kind: int = RooUnfolding.kBiasSDM) -> VectorOutput:
        """Return the toys' standard deviation (0), standard error (1) or RMS residual (2)."""
        return self.converter.to_vector(self._get_bias_study().compute_bias_errors(kind))

    def Pull(self, bin: int = 1) -> VectorOutput:
        """Return ``(value - truth) / error`` of each toy, in one element of the vector."""
        return self.converter.to_vector(self._get_bias_study().pulls[:, bin])

    def VAvgPull(self) -> VectorOutput:
        """Return the mean pull of each bin."""
        return self.converter.to_vector(self._get_bias_study().pulls.mean(axis=0))

    def CoverageProbV(self, sigma: float = 1) -> VectorOutput:
        """Return the probability that each bin's interval covers the truth, given its bias."""
        coverage = self._get_bias_study().compute_coverage(self._get_errors(self.kErrors), sigma)
        return self.converter.to_vector(coverage)

    def ScanCoverage(
        self, regparms: Iterable[float], bin: int = -1, sigma: float = 1
    ) -> VectorOutput:
        """Return the coverage for each of `regparms`: in element `bin`, or the mean for -1."""
        coverages = [
            study.compute_coverage(errors, sigma) for study, errors in self._scan_bias(regparms)
        ]
        return self.converter.to_vector(select_bin_or_mean(coverages, bin))

    def ScanBias2Var(self, regparms: Iterable[float], bin: int = -1) -> VectorOutput:
        """Return the squared bias plus the variance for each of `regparms`, like `ScanCoverage`."""
        mse = [study.bias**2 + errors**2 for study, errors in self._scan_bias(regparms)]
        return self.converter.to_vector(select_bin_or_mean(mse, bin))

    # State

    def _restore_defaults(self) -> None:
        self._config, self._verbosity = UnfoldingConfig(), 1
        self._parameters: dict[str, Any] = dict(self.PARAMETERS)
        self._invalidate_results()

    def _invalidate_results(self) -> None:
        self._solver = self._bias_study = None

    def _copy_state(self, other: RooUnfold) -> None:
        self.name, self.title, self._verbosity = other.name, other.title, other._verbosity
        self._config, self._last_error_treatment = other._config, other._last_error_treatment
        self._update_parameters(**other._parameters)

    def _bind_parameters(self, values: list[object], keywords: dict[str, object]) -> None:
        for name in keywords:
            check_choice(f"parameter of {type(self).__name__}", name, self.PARAMETERS)
        if any(value is not None for value in values[len(self.PARAMETERS) :]):
            raise InputError(f"{type(self).__name__} takes {list(self.PARAMETERS)}, not {values}.")
        self._update_parameters(**dict(zip(self.PARAMETERS, values, strict=False)) | keywords)

    def _update_config(self, **changes: Any) -> None:
        self._config = replace(self._config, **changes)
        self._invalidate_results()

    def _update_parameters(self, **changes: object) -> None:
        self._parameters = self._parameters | changes  # not in place: clones share the dict
        self._invalidate_results()

    @property
    def converter(self) -> Converter:
        """The converter of the outputs, which matches the type of the data."""
        return create_converter(require_input(self._config.use_pyroot, "data", "SetMeasured"))

    # Unfolding

    def _build_dataset(self) -> Dataset:
        return self._config.build_dataset(self.REQUIRES_DATA_ERRORS)

    def _build_solver(self) -> Solver:
        has_response_errors = self._config.systematics != DATA_ERRORS_ONLY
        options = self._get_method_options() | {
            "response_errors": self.RESPONSE_ERRORS if has_response_errors else None,
            "fake_model": self.FAKE_MODEL,
            "seed": self._config.seed,
        }
        return Solver(
            self._config,
            self._build_simulation(),
            self._build_truth_binning(),
            self.METHOD,
            options,
            is_classical=self.IS_CLASSICAL,
            requires_data_errors=self.REQUIRES_DATA_ERRORS,
            corrects_out_of_range=self.CORRECTS_OUT_OF_RANGE,
        )

    def _get_solver(self) -> Solver:
        if self._solver is None:
            self._warn_about_inputs()
            self._solver = self._build_solver()
        return self._solver

    def _get_estimate(self, with_errors: bool = True) -> Estimate:
        return self._get_solver().get_estimate(with_errors)

    def _get_values(self) -> Array:
        return self._get_estimate(with_errors=False).values

    def _get_errors(self, err: int) -> Array:
        return np.sqrt(np.diag(self._get_covariance(err)))

    def _get_covariance(self, err: int) -> Array:
        check_choice("error treatment", err, range(self.kDefault, self.kCovToys + 1))
        if err == self.kDefault:
            err = self._last_error_treatment
        self._last_error_treatment = err
        if err == self.kNoError:
            return np.diag(np.abs(self._get_values()))
        uses_toys = err in (self.kErrorsToys, self.kCovToys)
        estimate = self._get_solver().get_toy_estimate() if uses_toys else self._get_estimate()
        excludes_data = self._config.systematics == SIMULATION_ERRORS_ONLY
        cov = estimate.sum_covariances(["response"]) if excludes_data else estimate.cov
        return cov if _has_correlations(err) else np.diag(np.diag(cov))

    def _get_bias_study(self) -> BiasStudy:
        if self._bias_study is None:
            self.CalculateBias()
        assert self._bias_study is not None
        return self._bias_study

    def _scan_bias(self, regparms: Iterable[float]) -> Iterator[tuple[BiasStudy, Array]]:
        """Repeat the last bias study for each of `regparms`; yield it with the data's errors."""
        study = self._get_bias_study()
        for regparm in regparms:
            clone = self.Clone()
            clone.SetRegParm(regparm)
            clone._solver = clone._build_solver()  # does not repeat the warnings
            clone.CalculateBias(len(study.residuals), study.truth)
            yield clone._get_bias_study(), clone._get_errors(self.kErrors)

    # Methods that subclasses override

    def _get_method_options(self) -> dict[str, object]:
        return {"roounfold_bins": True}

    def _get_scan_range(self) -> ScanRange:
        return self.SCAN_RANGE

    def _build_simulation(self) -> MigrationCounts:
        return self._config.get_simulation()

    def _build_truth_binning(self) -> Binning:
        return self.response().truth_layout.to_binning()

    def _warn_about_inputs(self) -> None:
        simulation = self._config.get_simulation()
        warn_about_zero_errors(self._config)
        if not self.CORRECTS_OUT_OF_RANGE:
            warn_about_out_of_range_counts(simulation)


def _has_correlations(err: int) -> bool:
    return err in (RooUnfolding.kCovariance, RooUnfolding.kCovToys) or err is RooUnfolding.kCovToy
