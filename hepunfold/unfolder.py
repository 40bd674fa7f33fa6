"""The public `Unfolder`, which applies a method to a problem."""

import dataclasses
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any, Self

import numpy as np

from hepunfold.errors import InputError, check_choice, check_number, check_seed
from hepunfold.inputs import read_bins
from hepunfold.methods import get_method_class
from hepunfold.methods.classical import Classical
from hepunfold.methods.free_rates import (
    check_control_regions,
    train_with_free_rates,
    unfold_with_free_rates,
)
from hepunfold.methods.input_summary import add_input_summary
from hepunfold.methods.refolding import add_goodness_of_fit, report_mismatch
from hepunfold.methods.unsimulated_bins import UnsimulatedBins
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.background import BackgroundsLike
from hepunfold.problem.builder import ResponsesLike, build_problem, validate_problem
from hepunfold.problem.dataset_reader import (
    BatchLike,
    check_data_are_modeled,
    list_ignored_counts,
    read_batch,
    read_dataset,
)
from hepunfold.problem.luminosity import LuminositiesLike, check_equal_luminosity
from hepunfold.problem.options import read_options
from hepunfold.problem.pruning import prune_systematics
from hepunfold.problem.shared_simulation import divide_shared_simulations
from hepunfold.problem.systematics_reader import SystematicsLike
from hepunfold.problem.variation_smoothing import smooth_systematics
from hepunfold.progress import report_progress, track_progress
from hepunfold.response import Response
from hepunfold.response.accumulator import ResponseAccumulator
from hepunfold.response.contents import ResponseContents
from hepunfold.result import BatchResult, Result
from hepunfold.shape.corrector import ShapeCorrector
from hepunfold.typing import Array, DataLike, FloatArray, HistogramLike, Record

# The options that set a field of `Problem`.
PROBLEM_FIELD_BY_OPTION = {"response_errors": "response_errors", "fake_model": "fake_model_name"}
COMMON_OPTIONS = (*PROBLEM_FIELD_BY_OPTION, "max_unexpected", "shape_correction", "prune_threshold")
DEFAULT_MAX_UNEXPECTED = 0.01


class Unfolder:
    """Correct measured histograms for the detector effects that a response describes.

    Parameters
    ----------
    response
        A `Response`, or ``{channel: Response}`` for several measurements of one truth spectrum.
        A channel whose response is None is a control region, with the bins of its backgrounds.
        The ``problem`` of another unfolder is accepted too; it includes the arguments from
        `background` to `luminosity`.
    method
        ``"npu"``, ``"fbu"``, ``"profile"``, ``"ibu"``, ``"invert"``, ``"bin_by_bin"``,
        ``"svd"``, ``"tikhonov"``, ``"ids"``, ``"gp"`` or ``"wiener_svd"``.
    background
        Expected counts that do not scale with the signal: a histogram or ``{name: histogram}``,
        within a dict by channel if there are several channels.
    systematics
        `Systematic` objects, or ``{channel: [...]}``. The variations of the response are added.
    free_rates
        The names of the backgrounds whose normalization is fitted without a constraint. The
        fitted factors are in `Result.rates`.
    luminosity
        ``{channel: luminosity}`` for channels that are separate datasets. The result is the truth
        count of their sum. Channels of one dataset share a key: ``("ee", "mumu")`` or
        ``"ee, mumu"``. By default all channels are one dataset, and data whose rates contradict
        this raise an `InputError`.
    seed
        The same inputs and seed give the same result.
    **options
        The options of the method, and for every method:

        - ``response_errors``: ``"full"``, ``"cells"`` (independent cells with fixed totals, as
          in RooUnfold) or None.
        - ``fake_model``: ``"share"`` (a known fraction of each measured bin), ``"bin"`` (an
          additional truth bin) or ``"subtract"`` (the simulated fakes, scaled to the data).
        - ``shape_correction``: correct for the simulated shape inside the truth bins and beyond
          their range. By default True for ``"npu"``, ``"fbu"`` and ``"profile"``.
        - ``max_unexpected``: the largest fraction of the data, 0.01 by default, that may lie
          where no signal, fakes or background are expected.
        - ``prune_threshold``: omit the systematics whose effect is below this fraction of the
          data's statistical error in every bin. The default, 0, keeps all.

    Examples
    --------
    >>> response = Response.from_matrix([[0.8, 0.2], [0.2, 0.8]])
    >>> Unfolder(response, "invert").unfold([600, 900]).values.round()
    array([ 500., 1000.])
    """

    def __init__(
        self,
        response: ResponsesLike | Problem,
        method: str = "npu",
        *,
        background: BackgroundsLike | None = None,
        systematics: SystematicsLike | None = (),
        free_rates: str | Iterable[str] | None = (),
        luminosity: LuminositiesLike | None = None,
        seed: int = 0,
        **options: object,
    ) -> None:
        if not isinstance(response, Problem):
            problem = build_problem(response, background, systematics, free_rates or (), luminosity)
        elif background is None and luminosity is None and not (systematics or free_rates):
            problem = response
        else:
            raise InputError(
                "background, systematics, free_rates and luminosity need a hu.Response, not a "
                "Problem."
            )

        self.method = _normalize_method_name(method)
        _check_option_names(self.method, options)
        self.seed = check_seed(seed)
        self._max_unexpected = _read_max_unexpected(options)
        self._prune_threshold = check_number("prune_threshold", options.get("prune_threshold", 0))
        self.options = read_options(options, problem.truth_binning)
        self.problem = validate_problem(_apply_problem_options(problem, self.options))
        if not isinstance(response, Problem):
            self.problem = divide_shared_simulations(self.problem)
        method_options = {
            name: value for name, value in self.options.items() if name not in COMMON_OPTIONS
        }
        method_class = get_method_class(self.method)
        self.estimator = method_class(problem=self.problem, seed=self.seed, **method_options)
        if isinstance(self.estimator, Classical):
            check_control_regions(self.problem, self.method)
        shape_correction = self.options.get("shape_correction")
        check_choice("shape_correction", shape_correction, [False, True, None])
        if shape_correction is None:
            shape_correction = self.estimator.corrects_shape_by_default
        self.shape_correction = bool(shape_correction)
        self._corrector = ShapeCorrector(self.problem, self.estimator.SHAPE_CORRECTION_MODE)

    def replace(
        self,
        *,
        problem: Problem | None = None,
        method: str | None = None,
        seed: int | None = None,
        **options: object,
    ) -> Unfolder:
        """Return a copy with other arguments.

        Another method keeps only the options that all methods have. The same method keeps its
        trained parameters, and trains again only if they do not apply to the new problem.
        """
        is_same_method = method in (None, self.method)
        method = _normalize_method_name(method or self.method)
        _check_option_names(method, options)  # excludes the named parameters of the constructor
        merged_options = {
            name: value
            for name, value in self.options.items()
            if is_same_method or name in COMMON_OPTIONS
        }
        merged_options.update(options)
        seed = self.seed if seed is None else seed
        unfolder = Unfolder(problem or self.problem, method, seed=seed, **merged_options)
        if is_same_method and (state := self.estimator.get_state()):
            unfolder.estimator.set_state(state)
        return unfolder

    @property
    def response(self) -> Response | dict[str, Response]:
        """The nominal response, or a dict of those of the channels that have one."""
        problem, responses = self.problem, {}
        for channel in problem.channels:
            if not channel.has_response:
                continue
            accumulator = ResponseAccumulator(
                channel.binning, problem.truth_binning, {None: channel.simulation}
            )
            contents = ResponseContents(
                accumulator, has_simulated_truth=problem.has_simulated_truth
            )
            responses[channel.name or ""] = Response(contents)
        return responses if problem.channel_names else responses[""]

    def read(self, data: DataLike | Dataset, cov: DataLike | None = None) -> Dataset:
        """Validate a dataset and return it over the flat measured bins of all channels."""
        if isinstance(data, Dataset):
            return data
        dataset = read_dataset(data, cov, self.problem)
        check_equal_luminosity(self.problem, dataset)
        return dataset

    @report_progress("Training")
    def fit(self, data: DataLike | Dataset, *, cov: DataLike | None = None) -> Self:
        """Train an amortized method for datasets similar to `data`. Other methods do nothing."""
        dataset = self.read(data, cov)
        check_data_are_modeled(dataset, self.problem, self._max_unexpected)
        with self.estimator.use_problem(self.get_problem(dataset)) as estimator:
            if self.problem.free_rates:
                train_with_free_rates(estimator, dataset)
            else:
                with report_mismatch(estimator.problem, dataset):
                    estimator.fit(dataset)
        return self

    def get_problem(self, data: Dataset) -> Problem:
        """Return the problem with which `data` are unfolded, with any shape correction."""
        problem = self._corrector.correct(data) if self.shape_correction else self.problem
        systematics = self.prepare_systematics(data).systematics
        if systematics is problem.systematics:
            return problem  # with its cached arrays
        return dataclasses.replace(problem, systematics=systematics)

    def prepare_systematics(self, data: Dataset) -> Problem:
        """Return the problem whose systematics are smoothed and pruned for `data`."""
        has_prior = isinstance(self.estimator, Classical) and self.estimator.is_regularized
        problem = smooth_systematics(self.problem, data)
        return prune_systematics(
            problem, data, self._prune_threshold, uses_simulated_truth=has_prior
        )

    def fold(self, truth: HistogramLike) -> FloatArray | dict[str, FloatArray]:
        """Return the expected data for `truth` under this unfolder's own model.

        They include the fakes, the backgrounds and any shape correction, at the nominal values of
        the systematics. Unfolding them gives `truth`, apart from regularization and priors.

        Returns
        -------
        expected
            In the measured shape, or ``{channel: expected}``.
        """
        problem = self.problem
        expected = self._compute_expected_counts(truth)
        arrays = [
            expected[channel.bin_slice].reshape(channel.binning.shape)
            for channel in problem.channels
        ]
        return (
            dict(zip(problem.channel_names, arrays, strict=True))
            if problem.channel_names
            else arrays[0]
        )

    def build_asimov_data(self, truth: HistogramLike | None = None) -> Dataset:
        """Return the data that `fold` expects, with Poisson variances and no fluctuations.

        Unfolding them gives the expected uncertainties. They are accepted wherever data are.

        Parameters
        ----------
        truth
            The truth counts at the luminosity of the data; by default the simulated ones.
        """
        if self.problem.has_data_variations:
            raise InputError(
                "A systematic varies the observed data, which Asimov data replace. Omit it, or "
                "vary the response instead."
            )
        if truth is None and not self.problem.has_simulated_truth:
            raise InputError("Asimov data require truth, as the response has no truth spectrum.")
        counts = self._compute_expected_counts(
            self.problem.simulated_truth if truth is None else truth
        )
        if counts.sum() <= 0:
            raise InputError(f"The Asimov data sum to {counts.sum():g}. Pass a positive truth.")
        return Dataset(counts, np.abs(counts), is_asimov=True)

    def _compute_expected_counts(self, truth: HistogramLike) -> Array:
        problem = self.problem
        spectrum, _ = read_bins(truth, problem.truth_binning, "spectrum", "truth")
        if self.shape_correction:
            problem = self._corrector.correct_for_truth(spectrum)
        return problem.compute_expected_signal(spectrum) + problem.background.values

    @report_progress("Unfolding")
    def unfold(self, data: DataLike | Dataset, *, cov: DataLike | None = None) -> Result:
        """Unfold one measured histogram, or ``{channel: histogram}``.

        Parameters
        ----------
        data
            Any histogram-like object on the measured bins, or on finer bins.
        cov
            The covariance over ``data.ravel()``, if the bins are correlated.
        """
        dataset = self.read(data, cov)
        check_data_are_modeled(dataset, self.problem, self._max_unexpected)
        problem = self.get_problem(dataset)
        retained = {systematic.name for systematic in problem.systematics}
        pruned_names = [item.name for item in self.problem.systematics if item.name not in retained]
        used_bin_mask = problem.likelihood_bin_mask
        with self.estimator.use_problem(problem) as estimator:
            if problem.free_rates:
                estimate, problem = unfold_with_free_rates(estimator, dataset)
            else:
                with report_mismatch(problem, dataset):
                    estimate = estimator.unfold(dataset)
                if isinstance(estimator, Classical):
                    used_bin_mask = problem.measured_bin_mask
        estimate = add_goodness_of_fit(estimate, problem, dataset)
        ignored_counts = list_ignored_counts(dataset, used_bin_mask)
        diagnostics = {**estimate.diagnostics, "ignored": ignored_counts}
        if self._prune_threshold:
            diagnostics["pruned"] = pruned_names
        if dataset.is_asimov:
            diagnostics["asimov"] = True
        if self.shape_correction:
            diagnostics |= self._corrector.describe(problem)
        estimate = dataclasses.replace(estimate, diagnostics=diagnostics)
        if unsimulated_bins := self._find_unsimulated_bins(problem):
            estimate = unsimulated_bins.add_uncertainty(estimate, dataset, self.seed)
        estimate = add_input_summary(estimate, self.problem, problem, dataset)

        unconstrained_bins: tuple[int, ...] = ()
        if not estimate.interpolates_unconstrained_bins:
            unconstrained_bins = tuple(np.flatnonzero(problem.unconstrained_bin_mask).tolist())
        groups = {
            systematic.name: systematic.group
            for systematic in problem.systematics
            if systematic.group
        }
        settings = {"seed": self.seed} | {
            name: getattr(value, "__name__", "function") if callable(value) else value
            for name, value in self._persistent_options.items()
        }
        if self.problem.free_rates:
            settings["free_rates"] = list(self.problem.free_rates)
        if problem.total_luminosity is not None:
            settings["luminosity"] = problem.total_luminosity
        return Result(
            problem.truth_binning, estimate, self.method, settings, unconstrained_bins, groups
        )

    @report_progress("Unfolding datasets")
    def unfold_many(
        self, counts: BatchLike | Dataset, *, variances: BatchLike | None = None
    ) -> BatchResult:
        """Unfold several datasets, such as bootstrap replicas, in one batch.

        Parameters
        ----------
        counts
            An array of shape (datasets, *measured shape), or ``{channel: array}``.
        variances
            The variances of weighted `counts`, in the same form.
        """
        problem = self.problem
        if isinstance(counts, Dataset):
            data = counts
        else:
            data = read_batch(counts, variances, problem)
            check_equal_luminosity(problem, data)
        check_data_are_modeled(data, problem, self._max_unexpected)
        # A variation of the data refers to the mean dataset, so such a batch is not split.
        can_split = self.shape_correction and not problem.has_data_variations
        if problem.free_rates or (can_split and not self._corrector.can_share_correction(data)):
            return self._unfold_separately(data)
        problem = self.get_problem(data)
        with self.estimator.use_problem(problem) as estimator:
            flat_result = estimator.unfold_many(data)
        if unsimulated_bins := self._find_unsimulated_bins(problem):
            flat_result = unsimulated_bins.add_batch_errors(flat_result, data)

        def reshape_to_truth(flat_array: Array, unconstrained_value: float) -> Array:
            array = np.where(problem.unconstrained_bin_mask, unconstrained_value, flat_array)
            return array.reshape(len(array), *problem.truth_binning.shape)

        return BatchResult(
            reshape_to_truth(flat_result.values, np.nan),
            lambda: reshape_to_truth(flat_result.errors, np.inf),
        )

    def _unfold_separately(self, data: Dataset) -> BatchResult:
        """Unfold one dataset at a time, as each has its own backgrounds or response."""
        # The check applies to the mean dataset, not to each fluctuation.
        unfolder = self.replace(max_unexpected=1)
        variances = np.broadcast_to(data.variances, data.values.shape)
        datasets = map(Dataset, data.values, variances, repeat(data.cov))
        results = track_progress(map(unfolder.unfold, datasets), "Datasets", len(data.values))
        values, errors = np.stack([(result.values, result.errors) for result in results], axis=1)
        return BatchResult(values, errors.copy)

    def _find_unsimulated_bins(self, problem: Problem) -> UnsimulatedBins | None:
        return None if self.options.get("roounfold_bins") else UnsimulatedBins.from_problem(problem)

    @property
    def _persistent_options(self) -> dict[str, Any]:
        """The options without the executor, which cannot be saved and affects no result."""
        return {name: value for name, value in self.options.items() if name != "executor"}

    def __repr__(self) -> str:
        return f"Unfolder({self.response}, {self.method!r})"

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        for name, value in self._persistent_options.items():
            if callable(value):
                raise InputError(
                    f"An unfolder whose option {name} is a function cannot be saved, because "
                    "files hold no code. Save its result instead."
                )
        return {
            "problem": self.problem.to_record(),
            "method": self.method,
            "seed": self.seed,
            "options": self._persistent_options,
            "learned": self.estimator.get_state(),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild from the output of `to_record`."""
        problem = Problem.from_record(record["problem"])
        unfolder = cls(problem, record["method"], seed=record["seed"], **record["options"])
        if record["learned"]:
            unfolder.estimator.set_state(record["learned"])
        return unfolder


def _normalize_method_name(method: str) -> str:
    # `get_method_class` reports a value of another type.
    return method.lower() if isinstance(method, str) else method


def _check_option_names(method: str, names: Iterable[str]) -> None:
    valid_names = [*get_method_class(method).get_option_names(), *COMMON_OPTIONS]
    for name in names:
        check_choice(f"option of {method}", name, valid_names)


def _read_max_unexpected(options: Mapping[str, object]) -> float:
    value = options.get("max_unexpected", DEFAULT_MAX_UNEXPECTED)
    fraction = check_number("max_unexpected", value)
    if fraction > 1:
        raise InputError(f"max_unexpected must be a fraction from 0 to 1, not {value!r}.")
    return fraction


def _apply_problem_options(problem: Problem, options: Mapping[str, Any]) -> Problem:
    fields = {
        field: options[name] for name, field in PROBLEM_FIELD_BY_OPTION.items() if name in options
    }
    return dataclasses.replace(problem, **fields) if fields else problem
