"""The measured data."""

from dataclasses import dataclass
from functools import cached_property

from hepunfold.inputs.replicas import Replicas
from hepunfold.typing import Array


@dataclass(frozen=True, eq=False)
class Dataset:
    """One dataset, or several along a first axis, over the measured bins of all channels.

    `cov` is None unless the bins are correlated. `replicas` is None unless one dataset was read
    from a `Spectrum` that has them. Asimov data are the expected counts of a truth spectrum.
    """

    values: Array
    variances: Array
    cov: Array | None = None
    replicas: Replicas | None = None
    is_asimov: bool = False

    @cached_property
    def mean_dataset(self) -> Dataset:
        """The mean of several datasets, or the only one. Data variations are relative to it."""
        if self.values.ndim == 1:
            return self
        return Dataset(self.values.mean(0), self.variances.mean(0), self.cov)
