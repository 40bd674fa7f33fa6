"""The configuration schema of Asimov data and of the optimization of the truth bins."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from hepunfold.cli.fields import OPTION_LITERALS, ConfigModel, Fraction
from hepunfold.cli.input_schema import HistogramConfig


def _parse_switch(value: Any) -> Any:
    """Convert true to the default options, and false to None."""
    literal = OPTION_LITERALS.get(str(value).lower(), value)
    return {} if literal is True else None if literal is False else literal


class AsimovConfig(ConfigModel):
    """The truth spectrum whose expected data are unfolded: by default the simulated one."""

    shorthand_key = "truth"
    truth: HistogramConfig | None = None
    scale: Annotated[float, Field(gt=0)] = 1.0


class BinningLimitsConfig(ConfigModel):
    """The limits of `optimize_binning`, where they differ from its defaults."""

    min_purity: Annotated[Fraction, Field(ge=0, le=1)] | None = None
    max_relative_error: Annotated[Fraction, Field(gt=0)] | None = None


OptionalAsimovConfig = Annotated[AsimovConfig | None, BeforeValidator(_parse_switch)]
OptionalBinningLimitsConfig = Annotated[BinningLimitsConfig | None, BeforeValidator(_parse_switch)]
