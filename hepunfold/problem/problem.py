"""The inputs of an unfolding other than the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import compress
from typing import Self

import numpy as np

from hepunfold.binning import Binning
from hepunfold.linalg import safe_divide
from hepunfold.matrices import add_matrices, multiply_vectors, scale_columns, scale_rows, stack_rows
from hepunfold.problem.background import Background
from hepunfold.problem.channel import Channel, concatenate_channels, create_channels
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.fake_models import FAKE_MODELS, FakeModel
from hepunfold.problem.shape_correction import ShapeCorrection
from hepunfold.problem.sparse_background import estimate_expected_variances
from hepunfold.problem.variation import ResolvedSystematic, Variation
from hepunfold.response import MigrationCounts
from hepunfold.typing import Array, BoolArray, Matrix, Record


@dataclass(frozen=True, eq=False)
class Problem:
    """The responses, backgrounds and systematics of an unfolding.

    Arrays over measured bins concatenate the bins of all channels. If the simulations are toys
    along a first axis, the properties have that axis too, except for the masks.

    Attributes
    ----------
    truth_binning
        The truth bins, which all channels share.
    channels
        The measured bins and the simulated counts of each channel.
    has_simulated_truth
        False for a matrix of probabilities without a truth, whose `simulated_truth` is arbitrary.
    backgrounds
        The backgrounds by name.
    systematics
        The systematic uncertainties.
    response_errors, fake_model_name
        The options ``response_errors`` and ``fake_model`` of `Unfolder`.
    total_luminosity
        The sum of the datasets' luminosities, or None if they were not given.
    free_rates
        The names of the backgrounds whose normalization has no constraint.
    uses_observed_variances
        If True, the variances of the backgrounds are as given, as in RooUnfold and TUnfold.
    shape
        The correction of the responses for one dataset. It is not saved.
    """

    truth_binning: Binning
    channels: tuple[Channel, ...]
    has_simulated_truth: bool = True
    backgrounds: Mapping[str, Background] = field(default_factory=dict)
    systematics: tuple[ResolvedSystematic, ...] = ()
    response_errors: str | None = "full"
    fake_model_name: str = "share"
    total_luminosity: float | None = None
    free_rates: tuple[str, ...] = ()
    uses_observed_variances: bool = False
    shape: ShapeCorrection | None = None

    @property
    def channel_names(self) -> tuple[str, ...]:
        """The names of the channels; empty for a single response."""
        return tuple(channel.name for channel in self.channels if channel.name is not None)

    @property
    def simulations(self) -> tuple[MigrationCounts, ...]:
        """The simulated counts of each channel."""
        return tuple(channel.simulation for channel in self.channels)

    @property
    def measured_bin_count(self) -> int:
        """The number of measured bins in all channels."""
        return self.channels[-1].bin_slice.stop

    @property
    def has_response_errors(self) -> bool:
        """True if the statistics of the response are known and are to be propagated."""
        has_variances = any(simulation.has_variances for simulation in self.simulations)
        return has_variances and bool(self.response_errors)

    @property
    def has_data_variations(self) -> bool:
        """True if a systematic varies the data."""
        return any(side.data for systematic in self.systematics for side in systematic.variations)

    @cached_property
    def fake_model(self) -> FakeModel:
        """The treatment of fakes."""
        return FAKE_MODELS[self.fake_model_name](self.channels)

    @cached_property
    def simulated_matrix(self) -> Matrix:
        """P[measured, truth], including the efficiency and the luminosity, without the fakes."""
        return stack_rows([channel.matrix for channel in self.channels])

    @cached_property
    def matrix(self) -> Matrix:
        """`simulated_matrix` with any shape correction, which can give it negative elements."""
        matrix = self.simulated_matrix
        if self.shape is None:
            return matrix
        reference_signal = matrix @ self.shape.reference_truth
        return add_matrices(matrix, scale_rows(self.shape.relative_matrix, reference_signal))

    @cached_property
    def acceptance(self) -> Array:
        """The simulated fraction of each measured bin that is not fake."""
        return concatenate_channels(simulation.acceptance for simulation in self.simulations)

    @property
    def luminosity_fractions(self) -> Array:
        """The `Channel.luminosity_fraction` of each channel."""
        return np.array([channel.luminosity_fraction for channel in self.channels])

    @cached_property
    def simulated_truth(self) -> Array:
        """The simulated truth spectrum, averaged over channels and summed over datasets."""
        spectra = [simulation.truth for simulation in self.simulations]
        return reduce(np.add, spectra) / self.luminosity_fractions.sum()

    @property
    def simulated_measured(self) -> Array:
        """The simulated measured spectrum, including the fakes."""
        return concatenate_channels(simulation.measured for simulation in self.simulations)

    @property
    def simulated_measured_variances(self) -> Array:
        """The variances of `simulated_measured`."""
        return concatenate_channels(
            simulation.measured_variances for simulation in self.simulations
        )

    @property
    def out_of_range_counts(self) -> Array:
        """The simulated measured entries that are neither matched nor fakes."""
        return concatenate_channels(
            np.broadcast_to(simulation.out_of_range_counts, simulation.fakes.shape)
            for simulation in self.simulations
        )

    @property
    def channel_scales(self) -> Array:
        """The factor that normalizes each channel's simulation to its part of `simulated_truth`."""
        totals = np.stack([simulation.truth.sum(-1) for simulation in self.simulations], -1)
        fractions = self.luminosity_fractions
        return safe_divide(totals.sum(-1, keepdims=True) * fractions / fractions.sum(), totals)

    @cached_property
    def measured_bin_mask(self) -> BoolArray:
        """True for the measured bins with simulated signal. Classical methods use no others."""
        matched = concatenate_channels(
            simulation.matched_measured for simulation in self.simulations
        )
        return np.atleast_2d(matched).max(0) > 0

    @cached_property
    def likelihood_bin_mask(self) -> BoolArray:
        """True for the measured bins where signal, a background or modeled fakes are expected."""
        has_background = self.background.values > 0
        return self.measured_bin_mask | has_background | self.fake_model.predicted_bin_mask

    @cached_property
    def truth_bin_mask(self) -> BoolArray:
        """True for the truth bins with nonzero efficiency. The others are not fitted."""
        return np.atleast_2d(self.measured_bin_mask @ self.simulated_matrix).max(0) > 0

    @cached_property
    def unconstrained_bin_mask(self) -> BoolArray:
        """True for the truth bins with simulated entries and zero efficiency."""
        return ~self.truth_bin_mask & (self.simulated_truth != 0)

    @cached_property
    def background(self) -> Background:
        """The sum of the backgrounds, with the sum of their `background_variances`."""
        zeros = np.zeros(self.measured_bin_count)
        return Background(
            sum((background.values for background in self.backgrounds.values()), zeros),
            sum(self.background_variances.values(), zeros),
        )

    @cached_property
    def background_variances(self) -> dict[str, Array]:
        """The variances of each background, with their expectation in bins of few entries."""
        if self.uses_observed_variances:
            return {name: background.variances for name, background in self.backgrounds.items()}
        variances_by_name = {}
        starts = [channel.bin_slice.start for channel in self.channels]
        for name, background in self.backgrounds.items():
            variances = variances_by_name[name] = background.variances.astype(float)
            has_variances = np.logical_or.reduceat(variances != 0, starts)
            for channel in compress(self.channels, has_variances):
                bins, shape = channel.bin_slice, channel.binning.shape
                variances[bins] = estimate_expected_variances(
                    background.values[bins].reshape(shape), variances[bins].reshape(shape)
                ).ravel()
        return variances_by_name

    @cached_property
    def matrix_variances(self) -> Matrix:
        """The variance of each element of `matrix`, at fixed truth totals."""
        ones = np.ones(self.truth_binning.size)
        return stack_rows(
            [
                scale_columns(
                    item.simulation.count_variances, item.compute_count_weights(ones) ** 2
                )
                for item in self.channels
            ]
        )

    def with_observed_variances(self) -> Problem:
        """Return the problem with `uses_observed_variances`, if that changes anything."""
        if self.uses_observed_variances or not self.backgrounds:
            return self
        return replace(self, uses_observed_variances=True)

    @property
    def free_rate_templates(self) -> Array:
        """The change of the expected counts per unit of each free rate, [rate, measured bin]."""
        values = np.array([self.backgrounds[name].values for name in self.free_rates])
        templates = values.reshape(-1, self.measured_bin_count)
        return templates - self.fake_model.compute_subtracted_fakes(templates)

    def subtract_background(self, data: Array) -> Array:
        """Return the net data."""
        return data - self.background.values

    def fold_matched(self, truth: Array) -> Array:
        """Return ``P t``, without fakes or backgrounds, for spectra along the last axis."""
        folded = self._fold_counts(truth)
        if self.shape is None:
            return folded
        reference_signal = self._fold_counts(self.shape.reference_truth)
        return folded + reference_signal * multiply_vectors(self.shape.relative_matrix, truth)

    def _fold_counts(self, truth: Array) -> Array:
        # Folding the counts avoids computing P for each of hundreds of variations.
        return concatenate_channels(
            multiply_vectors(channel.simulation.counts, channel.compute_count_weights(truth))
            for channel in self.channels
        )

    def fold(self, truth: Array, data: Array | None = None) -> Array:
        """Return ``P t`` plus the fakes, without backgrounds.

        The fakes are those that the fake model expects in `data`. Without `data`, they are the
        simulated fraction of each bin in every fake model.
        """
        folded = self.fold_matched(truth)
        if data is None:
            return safe_divide(folded, self.acceptance)
        return self.fake_model.add_fakes(folded, self.subtract_background(data))

    def compute_expected_signal(self, truth: Array) -> Array:
        """Return the mean net data of toys: ``P t`` plus fakes that follow the fake model."""
        return self.fake_model.predict_with_fakes(self.fold_matched(truth))

    def compute_fold_variances(self, truth: Array) -> Array | float:
        """Return the approximate variances of `fold` from the size of the simulation."""
        if not self.response_errors:
            return 0.0
        matched_variances = concatenate_channels(
            channel.simulation.count_variances @ channel.compute_count_weights(truth) ** 2
            for channel in self.channels
        )
        return safe_divide(matched_variances, self.acceptance)

    def compute_data_shift(self, variation: Variation, data: Dataset) -> Array:
        """Return the varied data minus the nominal `data`."""
        shift = np.zeros(self.measured_bin_count)
        for index, varied_values in variation.data.items():
            bins = self.channels[index].bin_slice
            sign = -1 if index in variation.symmetrized_channels else 1
            shift[bins] = sign * (varied_values - data.mean_dataset.values[bins])
        return shift

    def without_systematics(self) -> Problem:
        """Return a copy that has no systematics."""
        return replace(self, systematics=()) if self.systematics else self

    def apply_variation(self, variation: Variation) -> Problem:
        """Return the problem with the responses and backgrounds of `variation`."""
        channels = list(self.channels)
        for index, simulation in variation.simulations.items():
            # A shallow copy, so that the variation does not retain a cached matrix.
            channels[index] = replace(channels[index], simulation=replace(simulation))
        backgrounds = dict(self.backgrounds)
        for name, values in variation.backgrounds.items():
            backgrounds[name] = replace(backgrounds[name], values=values)
        varied = replace(self, channels=tuple(channels), backgrounds=backgrounds, systematics=())
        if not variation.backgrounds:  # their variances take longer to estimate than a fold
            vars(varied).update(
                background=self.background, background_variances=self.background_variances
            )
        return varied

    def replace_simulations(
        self,
        simulations: Sequence[MigrationCounts],
        backgrounds: Mapping[str, Background] | None = None,
    ) -> Problem:
        """Return the problem with other nominal counts, and optionally other backgrounds.

        Each variation keeps its ratio to the nominal value in every cell.
        """
        backgrounds = self.backgrounds if backgrounds is None else backgrounds

        def rescale_variation(variation: Variation) -> Variation:
            rescaled_simulations = {}
            for index, varied in variation.simulations.items():
                old = self.channels[index].simulation.restrict_to(varied)
                new = simulations[index].restrict_to(varied)
                sumw = _rescale(varied.sumw, old.sumw, new.sumw)
                sumw2 = _rescale(varied.sumw2, old.sumw2, new.sumw2)
                rescaled_simulations[index] = varied.replace_cells(sumw, sumw2)
            rescaled_backgrounds = {
                name: _rescale(values, self.backgrounds[name].values, backgrounds[name].values)
                for name, values in variation.backgrounds.items()
            }
            rescaled_variances = {
                name: _rescale(
                    values, self.backgrounds[name].variances, backgrounds[name].variances
                )
                for name, values in variation.background_variances.items()
            }
            return replace(
                variation,
                simulations=rescaled_simulations,
                backgrounds=rescaled_backgrounds,
                background_variances=rescaled_variances,
            )

        channels = tuple(
            replace(channel, simulation=simulation)
            for channel, simulation in zip(self.channels, simulations, strict=True)
        )
        systematics = tuple(
            replace(systematic, variations=tuple(map(rescale_variation, systematic.variations)))
            for systematic in self.systematics
        )
        return replace(self, channels=channels, backgrounds=backgrounds, systematics=systematics)

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        return {
            "truth": self.truth_binning.to_record(),
            "measured": {
                channel.name or "": channel.binning.to_record() for channel in self.channels
            },
            "channels": [simulation.to_record() for simulation in self.simulations],
            "has_spectrum": self.has_simulated_truth,
            "backgrounds": {
                name: [background.values, background.variances]
                for name, background in self.backgrounds.items()
            },
            "variations": [systematic.to_record() for systematic in self.systematics],
            "response_errors": self.response_errors,
            "fake_model": self.fake_model_name,
            "luminosity_fractions": self.luminosity_fractions.tolist(),
            "total_luminosity": self.total_luminosity,
            "free_rates": list(self.free_rates),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild from the output of `to_record`."""
        return cls(
            truth_binning=Binning.from_record(record["truth"]),
            channels=create_channels(
                list(record["measured"]),
                [Binning.from_record(binning) for binning in record["measured"].values()],
                [MigrationCounts.from_record(simulation) for simulation in record["channels"]],
                record["luminosity_fractions"],
            ),
            has_simulated_truth=record["has_spectrum"],
            backgrounds={
                name: Background(values, variances)
                for name, (values, variances) in record["backgrounds"].items()
            },
            systematics=tuple(map(ResolvedSystematic.from_record, record["variations"])),
            response_errors=record["response_errors"],
            fake_model_name=record["fake_model"],
            total_luminosity=record["total_luminosity"],
            free_rates=tuple(record["free_rates"]),
        )


def _rescale(varied: Array, old_nominal: Array, new_nominal: Array) -> Array:
    """Return ``varied * new_nominal / old_nominal``, or `varied` where `old_nominal` is 0."""
    return varied * safe_divide(new_nominal, old_nominal, fill=1)
