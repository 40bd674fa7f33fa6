"""The three treatments of fakes, which are measured entries without a truth bin.

Each is a special case of one equation for the net data d, the data minus the backgrounds::

    d = P t / acceptance + fitted fakes + subtracted fakes

The base class gives each term its neutral value, and a subclass overrides one term. In the
formulas, F is the simulated fakes and m the simulated measured spectrum.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.problem.channel import Channel, concatenate_channels
from hepunfold.sparse_low_rank import AnyMatrix, add_outer_product
from hepunfold.typing import Array, BoolArray


class FakeModel:
    """The treatment of fakes in a set of channels.

    Unless a method takes a `channel`, its arrays span the measured bins of all channels.
    `net_data` may have a first axis of datasets.
    """

    is_subtracted: ClassVar[bool] = False  # the fakes are computed from each dataset

    def __init__(self, channels: Sequence[Channel]) -> None:
        self.channels = channels

    @cached_property
    def _measured_shape(self) -> tuple[int, ...]:
        """The shape (..., measured), with a first axis if the simulations are toys."""
        toy_shape = self.channels[0].simulation.fakes.shape[:-1]
        return (*toy_shape, self.channels[-1].bin_slice.stop)

    @cached_property
    def acceptance(self) -> Array:
        """The fraction of each measured bin that the equation attributes to the signal."""
        return np.ones(self._measured_shape)

    @cached_property
    def fitted_fakes(self) -> Array:
        """The simulated fakes (..., measured, channel); no columns unless yields are fitted."""
        return np.zeros((*self._measured_shape, 0))

    @cached_property
    def predicted_bin_mask(self) -> BoolArray:
        """True for the measured bins in which the simulated shape predicts fakes."""
        return concatenate_channels(channel.simulation.fakes for channel in self.channels) > 0

    def scale_fakes(self, net_data: Array) -> Array:
        """Return ``F sum(d) / sum(m)``, with the sums over each channel."""
        return concatenate_channels(
            channel.simulation.fakes
            * _compute_data_ratio(self._list_reference_channels(channel), net_data)
            for channel in self.channels
        )

    def _list_reference_channels(self, channel: Channel) -> list[Channel]:
        """Return the channels whose signal scales the fakes of `channel`: itself, if it has any."""
        if channel.has_signal:
            return [channel]
        return [other for other in self.channels if other.has_signal] or [channel]

    def add_fakes(self, folded: Array, net_data: Array) -> Array:
        """Return the folded signal ``P t`` with the fakes that are expected in `net_data`."""
        return folded + self.scale_fakes(net_data)

    def predict_with_fakes(self, folded: Array) -> Array:
        """Return the folded signal ``P t`` with its fakes, without reference to any data.

        Each channel keeps its simulated ratio of fakes to other entries.
        """
        fakes = []
        for channel in self.channels:
            references = self._list_reference_channels(channel)
            signal = sum(folded[item.bin_slice].sum() for item in references)
            simulated_signal = sum(
                (item.simulation.measured - item.simulation.fakes).sum() for item in references
            )
            fakes.append(channel.simulation.fakes * safe_divide(signal, simulated_signal))
        return folded + concatenate_channels(fakes)

    def compute_fitted_yields(self, net_data: Array) -> Array:
        """Return the expected yield of fitted fakes, of shape (..., channel)."""
        return np.zeros((*net_data.shape[:-1], len(self.channels)))

    def compute_subtracted_fakes(self, net_data: Array) -> Array:
        """Return the fakes that are subtracted from `net_data`."""
        return np.zeros_like(net_data)

    def compute_subtracted_variances(self, net_data: Array) -> Array:
        """Return the variances of `compute_subtracted_fakes` at a fixed scale factor."""
        return np.zeros_like(net_data)

    def correct_data(self, net_data: Array) -> Array:
        """Return the corrected data, ``(d - subtracted fakes) * acceptance``."""
        return net_data

    def chain_data_jacobian(self, jacobian_wrt_corrected: AnyMatrix) -> AnyMatrix:
        """Convert a Jacobian with respect to the corrected data to one for the net data."""
        return jacobian_wrt_corrected

    def chain_simulation_jacobians(
        self, jacobian_wrt_corrected: AnyMatrix, net_data: Array, channel: Channel
    ) -> tuple[AnyMatrix, AnyMatrix] | None:
        """Apply the chain rule through `correct_data` to the simulation of `channel`.

        Returns
        -------
        jacobian_wrt_matched, jacobian_wrt_fakes
            The Jacobians with respect to the matched entries and the fakes of each measured bin
            of `channel`; or None if the corrected data do not depend on them.
        """
        return None

    def differentiate_log_acceptance(self, channel: Channel) -> tuple[Array, Array]:
        """Return d ln(`acceptance`) with respect to each bin's matched entries and fakes."""
        return np.zeros(channel.binning.size), np.zeros(channel.binning.size)

    def compute_fake_weights(self, channel: Channel, truth_weights: Array) -> Array | float:
        """Return the weights of the fakes that leave this model unchanged by `truth_weights`."""
        return 1.0


class AcceptanceFakes(FakeModel):
    """``fake_model="share"``: fakes are the simulated fraction ``F / m`` of each measured bin."""

    @cached_property
    def acceptance(self) -> Array:
        """The simulated acceptance, ``1 - F / m``."""
        return concatenate_channels(channel.simulation.acceptance for channel in self.channels)

    @cached_property
    def predicted_bin_mask(self) -> BoolArray:
        """All False: a fraction predicts no count, so a bin of fakes alone has no information."""
        return np.zeros(self._measured_shape, dtype=bool)

    def add_fakes(self, folded: Array, net_data: Array) -> Array:
        """Return ``P t / acceptance``."""
        return safe_divide(folded, self.acceptance)

    def predict_with_fakes(self, folded: Array) -> Array:
        """Return ``P t / acceptance``, and scaled fakes in the bins without matched entries."""
        matched = concatenate_channels(
            channel.simulation.matched_measured for channel in self.channels
        )
        return np.where(
            matched > 0, safe_divide(folded, self.acceptance), super().predict_with_fakes(folded)
        )

    def correct_data(self, net_data: Array) -> Array:
        """Return ``d * acceptance``."""
        return net_data * self.acceptance

    def chain_data_jacobian(self, jacobian_wrt_corrected: AnyMatrix) -> AnyMatrix:
        """Multiply each column by the acceptance."""
        return jacobian_wrt_corrected * self.acceptance

    def chain_simulation_jacobians(
        self, jacobian_wrt_corrected: AnyMatrix, net_data: Array, channel: Channel
    ) -> tuple[AnyMatrix, AnyMatrix] | None:
        """Differentiate ``d (1 - F / m)``, where m includes F."""
        if not _has_fakes(channel):
            return None
        simulation, bins = channel.simulation, channel.bin_slice
        data_ratio = safe_divide(net_data[..., bins], simulation.measured)
        partial_wrt_fakes = -jacobian_wrt_corrected[..., bins] * data_ratio[..., None, :]
        wrt_measured = -partial_wrt_fakes * safe_divide(simulation.fakes, simulation.measured)
        return wrt_measured, partial_wrt_fakes + wrt_measured

    def differentiate_log_acceptance(self, channel: Channel) -> tuple[Array, Array]:
        """Differentiate ``ln(m - F) - ln(m)``, where m includes F."""
        simulation = channel.simulation
        inverse_measured = safe_divide(1, simulation.measured)
        inverse_signal = safe_divide(1, simulation.measured - simulation.fakes)
        return inverse_signal - inverse_measured, -inverse_measured

    def compute_fake_weights(self, channel: Channel, truth_weights: Array) -> Array:
        """Return the mean weight of the matched entries in each measured bin."""
        simulation = channel.simulation
        return safe_divide(simulation.counts @ truth_weights, simulation.matched_measured, fill=1)


class FittedFakes(FakeModel):
    """``fake_model="bin"``: each channel's fakes have the simulated shape and a free yield."""

    @cached_property
    def fitted_fakes(self) -> Array:
        """The simulated fakes (..., measured, channel); no columns if no channel has fakes."""
        fakes = np.zeros((*self._measured_shape, len(self.channels)))
        for index, channel in enumerate(self.channels):
            fakes[..., channel.bin_slice, index] = channel.simulation.fakes
        return fakes if fakes.any() else fakes[..., :0]

    def compute_fitted_yields(self, net_data: Array) -> Array:
        """Return the sum of `scale_fakes` in each channel."""
        fakes = self.scale_fakes(net_data)
        return np.stack([fakes[..., channel.bin_slice].sum(-1) for channel in self.channels], -1)


class SubtractedFakes(FakeModel):
    """``fake_model="subtract"``: the simulated fakes are scaled to the data and subtracted."""

    is_subtracted = True

    def compute_subtracted_fakes(self, net_data: Array) -> Array:
        """Return `scale_fakes`."""
        return self.scale_fakes(net_data)

    def compute_subtracted_variances(self, net_data: Array) -> Array:
        """Return the variances of F times the squared scale factor, or 0 where F is 0."""
        simulations = [channel.simulation for channel in self.channels]
        fakes = concatenate_channels(simulation.fakes for simulation in simulations)
        variances = concatenate_channels(simulation.fake_variances for simulation in simulations)
        return variances * safe_divide(self.scale_fakes(net_data), fakes) ** 2

    def correct_data(self, net_data: Array) -> Array:
        """Return ``d - F sum(d) / sum(m)``."""
        return net_data - self.scale_fakes(net_data)

    def chain_data_jacobian(self, jacobian_wrt_corrected: AnyMatrix) -> AnyMatrix:
        """Include the dependence of the subtracted fakes on each channel's total."""
        jacobian = jacobian_wrt_corrected
        for channel in self.channels:
            simulation, is_in_channel = channel.simulation, np.zeros(self._measured_shape[-1])
            is_in_channel[channel.bin_slice] = 1
            fake_fractions = safe_divide(simulation.fakes, simulation.measured.sum())
            wrt_total = jacobian_wrt_corrected[..., channel.bin_slice] @ fake_fractions
            jacobian = add_outer_product(jacobian, -wrt_total, is_in_channel)
        return jacobian

    def chain_simulation_jacobians(
        self, jacobian_wrt_corrected: AnyMatrix, net_data: Array, channel: Channel
    ) -> tuple[AnyMatrix, AnyMatrix] | None:
        """Differentiate ``d - F sum(d) / sum(m)``, where m includes F."""
        if not _has_fakes(channel):
            return None
        simulation = channel.simulation
        data_ratio = _compute_data_ratio([channel], net_data)
        partial_wrt_fakes = -jacobian_wrt_corrected[..., channel.bin_slice] * data_ratio[..., None]
        wrt_total = -partial_wrt_fakes @ safe_divide(simulation.fakes, simulation.measured.sum())
        wrt_fakes = partial_wrt_fakes + wrt_total[..., None]
        return wrt_fakes - partial_wrt_fakes, wrt_fakes


FAKE_MODELS: Mapping[str, type[FakeModel]] = {
    "share": AcceptanceFakes,
    "bin": FittedFakes,
    "subtract": SubtractedFakes,
}


def _compute_data_ratio(channels: Sequence[Channel], net_data: Array) -> Array:
    """Return ``sum(d) / sum(m)`` over the bins of `channels`, of shape (..., 1)."""
    data_total = sum(net_data[..., channel.bin_slice].sum(-1) for channel in channels)
    simulated_total = sum(channel.simulation.measured.sum(-1) for channel in channels)
    return safe_divide(data_total, simulated_total)[..., None]


def _has_fakes(channel: Channel) -> bool:
    """Return True if `channel` has fakes, even if their weights cancel."""
    return bool(channel.simulation.fakes.any() or channel.simulation.fake_variances.any())
