"""The configuration schema of an analysis with ``method: omnifold``."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from hepunfold.cli.fields import (
    ConfigKeyError,
    ConfigModel,
    ExpressionString,
    OneOrMany,
    OutputPath,
    UpAndDown,
    ValidationContext,
    allow_unnamed,
    check_keys,
)
from hepunfold.cli.input_schema import (
    BinningConfig,
    TreeInputConfig,
    is_single_histogram,
    is_single_variation,
)
from hepunfold.cli.schema import (
    AnalysisConfig,
    OptionsByName,
    OutputsConfig,
    PostprocessingConfig,
    normalize_named_options,
)
from hepunfold.cli.systematic_schema import SystematicConfig, VariedInputsConfig

METHOD_NAME = "omnifold"
METHOD_OPTIONS = "iterations", "bootstraps", "calibration", "steps"
# The other outputs need a response matrix.
SPECTRUM_OUTPUTS = (
    "result",
    "report",
    "hepdata",
    "latex",
    "plot",
    "uncertainties",
    "correlation",
    "csv",
    "json",
)


class MeasuredEventsConfig(TreeInputConfig):
    """The data or a background, with an expression for each measured feature."""

    values: dict[str, ExpressionString] = Field(default_factory=dict)


class SimulatedEventsConfig(TreeInputConfig):
    """A simulated sample, with an expression for each feature and observable."""

    measured: dict[str, ExpressionString] = Field(default_factory=dict)
    truth: dict[str, ExpressionString] = Field(default_factory=dict)
    observables: dict[str, ExpressionString] = Field(default_factory=dict)
    measured_cut: ExpressionString | None = None
    truth_cut: ExpressionString | None = None
    match: ExpressionString | None = None


SimulationConfig = Annotated[list[SimulatedEventsConfig], OneOrMany, Field(min_length=1)]
MeasuredVariations = Annotated[dict[str, MeasuredEventsConfig], UpAndDown]
BackgroundVariations = Annotated[
    dict[str, MeasuredVariations], allow_unnamed("", is_single_variation)
]


class VariedEventsConfig(VariedInputsConfig):
    """The variations of each input. They have only the keys that differ from the nominal one."""

    response: Annotated[dict[str, SimulationConfig], UpAndDown] = Field(default_factory=dict)  # type: ignore[assignment]
    background: BackgroundVariations = Field(default_factory=dict)  # type: ignore[assignment]
    data: MeasuredVariations = Field(default_factory=dict)  # type: ignore[assignment]


class EventSystematicConfig(VariedEventsConfig, SystematicConfig):
    """One systematic, or a family of `members`."""

    members: dict[str, VariedEventsConfig] = Field(default_factory=dict)  # type: ignore[assignment]

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in self.model_fields_set & {"constrain", "smooth", "only", "exclude"}:
            raise ConfigKeyError(f"{key!r} does not apply to omnifold. Remove it.", key)
        if bool(self.members) != bool(self.combine):
            raise ConfigKeyError(
                "Several variations, such as the range {1..100}, need combine: envelope, replicas "
                "or quadrature, and combine needs several variations."
            )
        return self


class ClosureConfig(ConfigModel):
    """The options of `studies.omnifold_closure`. `reweight` is an expression."""

    sample: SimulationConfig | None = None
    reweight: ExpressionString | None = None
    level: Annotated[float, Field(gt=0, lt=1)] = 0.01
    seed: Annotated[int, Field(ge=0)] | None = None


class SpectrumConfig(ConfigModel):
    """One binned result. Its axes have the names of truth features or observables."""

    binning: BinningConfig
    title: str = ""
    result: PostprocessingConfig = Field(default_factory=PostprocessingConfig)
    outputs: OutputsConfig = Field(default_factory=OutputsConfig)


class EventOutputsConfig(ConfigModel):
    """The paths of the saved `Unfolded` and of the tree of event weights."""

    unfolded: OutputPath = None
    weights: OutputPath = None


class OmniFoldConfig(ConfigModel):
    """A complete analysis: one training, and any number of spectra."""

    method: OptionsByName
    response: SimulationConfig
    data: MeasuredEventsConfig
    background: Annotated[
        dict[str, MeasuredEventsConfig], allow_unnamed("background", is_single_histogram)
    ] = Field(default_factory=dict)
    systematics: dict[str, EventSystematicConfig] = Field(default_factory=dict)
    spectra: dict[str, SpectrumConfig] = Field(default_factory=dict)
    studies: Annotated[dict[str, ClosureConfig], BeforeValidator(normalize_named_options)] = Field(
        default_factory=dict
    )
    outputs: EventOutputsConfig = Field(default_factory=EventOutputsConfig)
    seed: Annotated[int, Field(ge=0)] = 0
    title: str = ""
    experiment: str = ""
    _context: ValidationContext = PrivateAttr()

    def model_post_init(self, context: ValidationContext) -> None:
        """Retain the validation context."""
        self._context = context

    def build_output_config(self, spectrum: SpectrumConfig | None = None) -> AnalysisConfig:
        """Return the keys that the provenance needs, and the writers of `spectrum`."""
        config = AnalysisConfig.model_construct(title=self.title, experiment=self.experiment)
        if spectrum:
            config.title = spectrum.title or self.title
            config.result, config.outputs = spectrum.result, spectrum.outputs
        config.model_post_init(self._context)
        return config

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if len(self.method) > 1:
            raise ConfigKeyError("omnifold must be the only method. Remove the others.", "method")
        [(name, options)] = self.method.items()
        check_keys("option of omnifold", options, METHOD_OPTIONS, "method", name)
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        first_sample = self.response[0]
        for key in ("files", "measured", "truth"):
            if not getattr(first_sample, key):
                raise ConfigKeyError(f"The key {key!r} is missing.", "response")
        for name, spectrum in self.spectra.items():
            if not all(axis_names := spectrum.binning.axes or [""]):
                message = "Name each axis after its truth feature or observable."
                raise ConfigKeyError(message, "spectra", name, "binning")
            valid_names = [*first_sample.truth, *first_sample.observables]
            check_keys("observable", axis_names, valid_names, "spectra", name, "binning")
            kinds = spectrum.outputs.path_by_kind
            check_keys("output of a spectrum", kinds, SPECTRUM_OUTPUTS, "spectra", name, "outputs")
        if not (self.spectra or self.outputs.unfolded or self.outputs.weights):
            raise ConfigKeyError("The result would be lost. Specify spectra or outputs.")
        return self

    @model_validator(mode="after")
    def _check_studies(self) -> Self:
        for name, study in self.studies.items():
            if not self.spectra:
                raise ConfigKeyError("A study needs spectra to compare.", "studies", name)
            if name != "closure" and not (study.sample or study.reweight):
                message = f"OmniFold's study is 'closure'. {name!r} needs a sample or reweight."
                raise ConfigKeyError(message, "studies", name)
        return self
