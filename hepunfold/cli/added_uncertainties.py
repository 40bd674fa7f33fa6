"""Add the configured sources of uncertainty to a finished result."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hepunfold.cli.schema import UncertaintyConfig
from hepunfold.errors import InputError
from hepunfold.result import Result


def add_uncertainties(result: Result, configs: Mapping[str, UncertaintyConfig]) -> Result:
    """Call `Result.add_uncertainty` for each of `configs`."""
    for name, config in configs.items():
        sides: list[Any] = list(config.shift.values())
        if fractions := config.relative:
            if len(fractions) not in (1, result.binning.size):
                raise InputError(
                    f"relative of the uncertainty {name!r} has {len(fractions)} numbers. Give one, "
                    f"or one for each of the {result.binning.size} bins."
                )
            sides = [np.multiply(fractions, result.values.ravel()).reshape(result.binning.shape)]
        shift = tuple(sides) if len(sides) == 2 else next(iter(sides), None)
        result = result.add_uncertainty(name, shift, config.cov, group=config.group)
    return result
