"""The configuration schema of an analysis, shared by YAML files and the flags of ``unfold``."""

import inspect
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from hepunfold.cli.fields import (
    AxisKeys,
    CommaSeparated,
    ConfigKeyError,
    ConfigModel,
    Fraction,
    InputPath,
    OneOrMany,
    OptionValue,
    OutputPath,
    UpAndDown,
    ValidationContext,
    allow_unnamed,
    check_keys,
    parse_fraction,
    split_comma_list,
)
from hepunfold.cli.flags import SHARED_OPTION_FLAGS, list_method_options
from hepunfold.cli.input_schema import (
    BinningConfig,
    HistogramConfig,
    ResponseConfig,
    is_single_histogram,
)
from hepunfold.cli.planning_schema import OptionalAsimovConfig, OptionalBinningLimitsConfig
from hepunfold.cli.systematic_schema import SystematicConfig
from hepunfold.cli.theory_schema import FitConfig, PredictionConfig
from hepunfold.errors import InputError
from hepunfold.methods import METHODS
from hepunfold.outputs.metadata import compute_checksums

DEFAULT_METHOD = "npu"
# With `uncertainty: true`, these studies add their shift to the result's uncertainties.
UNCERTAINTY_STUDIES = "non_closure", "prior_dependence"
# No luminosity is this uncertain, so a bare 0.83 is probably meant as 0.83%.
MAX_BARE_LUMINOSITY_ERROR = 0.3


def normalize_named_options(value: Any) -> dict[str, Any]:
    """Convert ``"a, b"``, ``[a, {b: options}]`` or ``{a: null, b: options}`` to options by name."""
    options_by_name: dict[str, Any] = {}
    for item in [value] if isinstance(value, dict) else split_comma_list(value):
        for name, options in (item if isinstance(item, dict) else {str(item): None}).items():
            if name in options_by_name:
                raise InputError(f"{name!r} is listed twice. Remove or rename one.")
            options_by_name[name] = options or {}
    return options_by_name


def _parse_luminosity_error(value: Any) -> float:
    return parse_fraction(value, MAX_BARE_LUMINOSITY_ERROR)


def _check_luminosity_mapping(value: Any) -> Any:
    if not isinstance(value, dict):
        raise InputError(
            f"Expected the luminosity of each channel by name, not {value!r}. For a cross "
            "section, specify luminosity under 'result'."
        )
    return value


OptionsByName = Annotated[
    dict[str, dict[str, OptionValue]], BeforeValidator(normalize_named_options)
]
HepdataKeyword = Annotated[float | str, Field(union_mode="left_to_right")]


class ChannelConfig(ConfigModel):
    """The inputs of one measured spectrum. Without a response, it is a control region."""

    response: ResponseConfig | None = None
    data: HistogramConfig | None = None
    cov: InputPath | None = None
    background: Annotated[
        dict[str, HistogramConfig], allow_unnamed("background", is_single_histogram)
    ] = Field(default_factory=dict)
    systematics: dict[str, SystematicConfig] = Field(default_factory=dict)
    measured_binning: BinningConfig | None = None


class LuminosityConfig(ConfigModel):
    """The integrated luminosity and its relative uncertainty."""

    shorthand_key = "value"
    value: Annotated[float, Field(gt=0)]
    uncertainty: Annotated[float, Field(ge=0, lt=1), BeforeValidator(_parse_luminosity_error)] = 0.0


class UncertaintyConfig(ConfigModel):
    """A source to add to a result: a relative or an absolute shift, or a covariance."""

    shorthand_key = "relative"
    relative: Annotated[list[Fraction], OneOrMany] = Field(default_factory=list)
    shift: Annotated[dict[str, InputPath], UpAndDown] = Field(default_factory=dict)
    cov: InputPath | None = None
    group: str | None = None

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        if (self.relative and self.shift) or not (self.relative or self.shift or self.cov):
            raise InputError("An uncertainty requires either relative or shift, or a cov.")
        return self


class PostprocessingConfig(ConfigModel):
    """The transformations of the unfolded counts, in order of application, and their labels."""

    uncertainties: dict[str, UncertaintyConfig] = Field(default_factory=dict)
    project: AxisKeys | None = None
    luminosity: LuminosityConfig | None = None
    normalize: bool = False
    normalize_per: AxisKeys | None = None
    density: bool = False
    quantity: str | None = None
    units: str = ""
    keywords: dict[str, Annotated[list[HepdataKeyword], OneOrMany]] = Field(default_factory=dict)


class OutputsConfig(ConfigModel):
    """The path of each kind of output."""

    shorthand_key = "result"
    result: OutputPath = None
    response: OutputPath = None
    unfolder: OutputPath = None
    report: OutputPath = None
    hepdata: OutputPath = None
    histfactory: OutputPath = None
    latex: OutputPath = None
    plot: OutputPath = None
    detector_level: OutputPath = None
    prefit: OutputPath = None
    uncertainties: OutputPath = None
    correlation: OutputPath = None
    migration: OutputPath = None
    csv: OutputPath = None
    fit: OutputPath = None
    json_table: OutputPath = Field(default=None, alias="json")  # BaseModel defines `json`

    @property
    def path_by_kind(self) -> dict[str, str]:
        """The paths of the requested outputs, by their configuration keys."""
        return self.model_dump(by_alias=True, exclude_none=True)


class AnalysisConfig(ChannelConfig):
    """A complete analysis. Without `channels`, the inherited keys describe its only channel."""

    title: str = ""
    experiment: str = ""
    channels: dict[str, ChannelConfig] = Field(default_factory=dict)
    luminosity: Annotated[
        dict[str, Annotated[float, Field(gt=0)]], BeforeValidator(_check_luminosity_mapping)
    ] = Field(default_factory=dict)
    free_rates: Annotated[list[str], CommaSeparated] = Field(default_factory=list)
    unfolder: InputPath | None = None
    binning: BinningConfig | None = None
    truth_binning: BinningConfig | None = None
    optimize_binning: OptionalBinningLimitsConfig = None
    asimov: OptionalAsimovConfig = None
    method: OptionsByName = Field(default_factory=dict)
    options: dict[str, OptionValue] = Field(default_factory=dict)
    seed: Annotated[int, Field(ge=0)] | None = None
    studies: OptionsByName = Field(default_factory=dict)
    predictions: dict[str, PredictionConfig] = Field(default_factory=dict)
    fit: FitConfig | None = None
    result: PostprocessingConfig = Field(default_factory=PostprocessingConfig)
    outputs: OutputsConfig = Field(default_factory=OutputsConfig)
    _context: ValidationContext = PrivateAttr()

    def model_post_init(self, context: ValidationContext) -> None:
        """Retain the validation context, for `raw_config` and `inputs`."""
        self._context = context

    @property
    def raw_config(self) -> dict[str, Any]:
        """The configuration before validation, which outputs record as provenance."""
        return self._context.raw_config

    @property
    def inputs(self) -> list[tuple[str, str]]:
        """The (file, key) of each input."""
        return self._context.inputs

    @property
    def checksums(self) -> dict[str, str | None]:
        """The SHA-256 of each input file. All measurements of a file share one computation."""
        if not self._context.checksums:
            self._context.checksums = compute_checksums(file for file, _ in self.inputs)
        return self._context.checksums

    @property
    def channel_by_name(self) -> dict[str, ChannelConfig]:
        """The channels. A single unnamed channel has the name ``""``."""
        return self.channels or {"": self}

    @property
    def unfolder_options_by_label(self) -> dict[str, dict[str, Any]]:
        """The keyword arguments of each unfolder. The first one produces the main result."""
        if not self.method and self.unfolder:
            return {"": self.options}  # the saved unfolder determines the method
        if not self.method:
            return {DEFAULT_METHOD: {"method": DEFAULT_METHOD} | self.options}
        options_by_label = {}
        for key, method_options in self.method.items():
            # The key is a method name, unless the options name the method.
            label = key if "method" in method_options else key.lower()
            options_by_label[label] = {"method": key.lower()} | self.options | method_options
        return options_by_label

    @property
    def result_labels(self) -> list[str]:
        """The label of each result that is saved, starting with the main one."""
        return list(self.unfolder_options_by_label)

    @model_validator(mode="after")
    def _check_shared_keys(self) -> Self:
        if not self.channels:
            return self
        for key in {"response", "data", "background"} & self.model_fields_set:
            raise ConfigKeyError(f"With channels, specify {key!r} in each channel.", key)
        for name, systematic in self.systematics.items():
            if systematic.has_histograms:
                message = f"Only a scale can be shared. Specify {name!r} in each channel."
                raise ConfigKeyError(message, "systematics", name)
        return self

    @model_validator(mode="after")
    def _check_channel_keys(self) -> Self:
        has_any_response = any(channel.response for channel in self.channels.values())
        for name, channel in self.channel_by_name.items():
            is_control_region = has_any_response and channel.background
            required_keys = ["data"] if self.unfolder or is_control_region else ["response", "data"]
            parent_path = ("channels", name) if name else ()
            for key in required_keys:
                if not (getattr(channel, key) or (key == "data" and self.asimov)):
                    raise ConfigKeyError(f"The key {key!r} is missing.", *parent_path)
            for label, systematic in channel.systematics.items():
                if self.asimov and systematic.data:
                    message = f"{label!r} varies the observed data, which asimov replaces."
                    raise ConfigKeyError(message, *parent_path, "systematics", label)
            for key in ("response", "background", "systematics", "measured_binning"):
                if self.unfolder and (getattr(channel, key) or getattr(self, key)):
                    message = f"A saved unfolder defines {key!r}. Remove {key!r} or 'unfolder'."
                    raise ConfigKeyError(message, *parent_path, key)
        for key in ("luminosity", "free_rates"):
            if self.unfolder and getattr(self, key):
                message = f"A saved unfolder defines {key!r}. Remove {key!r} or 'unfolder'."
                raise ConfigKeyError(message, key)
        if self.unfolder and (self.binning or self.truth_binning or self.optimize_binning):
            message = "A saved unfolder defines the binning. Remove the binning or 'unfolder'."
            raise ConfigKeyError(message, "unfolder")
        return self

    @model_validator(mode="after")
    def _check_method_options(self) -> Self:
        unfolder_options = self.unfolder_options_by_label.values()
        for key, options in zip(self.method or [""], unfolder_options, strict=True):
            if method := options.get("method"):
                check_keys("method", [method], METHODS, "method", key)
                valid_names = [*list_method_options(method), *SHARED_OPTION_FLAGS]
                option_names = self.method.get(key, {}).keys() - {"method"}
                check_keys(f"option of {method}", option_names, valid_names, "method", key)
                check_keys(f"option of {method}", self.options, valid_names, "options")
        return self

    @model_validator(mode="after")
    def _check_fit_output(self) -> Self:
        if self.outputs.fit and not self.fit:
            raise ConfigKeyError("This output needs the top-level key 'fit'.", "outputs", "fit")
        return self

    @model_validator(mode="after")
    def _check_study_options(self) -> Self:
        if self.studies:
            from hepunfold.studies import STUDIES

            self.studies = {name.lower(): options for name, options in self.studies.items()}
            check_keys("study", self.studies, STUDIES, "studies")
            for name, options in self.studies.items():
                _unfolder, _data, *keywords = inspect.signature(STUDIES[name]).parameters
                valid_names = [key for key in keywords if key not in ("cov", "executor")]
                if name in UNCERTAINTY_STUDIES:
                    valid_names.append("uncertainty")
                check_keys(f"option of {name}", options, valid_names, "studies", name)
        return self
