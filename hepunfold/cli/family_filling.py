"""Fill the members of a family in one pass over the nominal trees."""

from collections.abc import Sequence

import hepunfold as hu
from hepunfold.binning import Binning
from hepunfold.cli.builders import build_response
from hepunfold.cli.dry_run import is_dry_run
from hepunfold.cli.input_schema import (
    HistogramConfig,
    ResponseExpressions,
    SampleConfig,
    TreeHistogramConfig,
    TreeResponseConfig,
)
from hepunfold.response import MigrationCounts
from hepunfold.typing import HistogramLike


def fill_varied_responses(
    variations: Sequence[Sequence[SampleConfig]],
    nominal_samples: Sequence[SampleConfig],
    nominal: hu.Response,
) -> list[hu.Response] | None:
    """Return a response for each variation, or None unless they change only expressions."""
    samples = [sample for variation in variations for sample in variation]
    if not (
        len(samples) == len(variations)
        and all(isinstance(item, TreeResponseConfig) for item in (*samples, *nominal_samples))
        and all(_sets_only_keys(item, *ResponseExpressions.model_fields) for item in samples)
    ):
        return None
    expressions = [item.model_dump(exclude_unset=True) for item in samples]
    binnings = nominal.measured_binning, nominal.truth_binning
    return [
        hu.Response.from_simulation(*binnings, counts)
        for counts in _fill_variations(nominal_samples, expressions, *binnings)
    ]


def fill_varied_histograms(
    variations: Sequence[HistogramConfig], nominal: HistogramConfig, binning: Binning
) -> list[HistogramLike] | None:
    """Return a histogram for each variation, or None unless they change only expressions."""
    if is_dry_run.get() or not (  # the placeholder of a response is not that of a histogram
        all(isinstance(item, TreeHistogramConfig) for item in (*variations, nominal))
        and all(_sets_only_keys(item, "values", "weight", "cut") for item in variations)
    ):
        return None

    # A response has variations, and a histogram is the measured spectrum of a diagonal response.
    def convert_keys(config: HistogramConfig) -> dict[str, object]:
        keys = config.model_dump(exclude_unset=True)
        values = keys.pop("values", None)
        return keys | ({"measured": values, "truth": values} if values else {})

    sample = TreeResponseConfig.model_construct(None, **convert_keys(nominal))
    return [
        binning.to_hist(counts.measured, counts.measured_variances)
        for counts in _fill_variations([sample], [*map(convert_keys, variations)], binning, binning)
    ]


def _sets_only_keys(config: SampleConfig | HistogramConfig, *keys: str) -> bool:
    return bool(config.model_fields_set) and config.model_fields_set <= set(keys)


def _fill_variations(
    samples: Sequence[SampleConfig],
    expressions: Sequence[dict[str, object]],
    measured_binning: Binning,
    truth_binning: Binning,
) -> list[MigrationCounts]:
    variations = {
        str(index): ResponseExpressions.model_construct(None, **keys)
        for index, keys in enumerate(expressions)
    }
    varied_samples = [sample.model_copy(update={"variations": variations}) for sample in samples]
    counts = build_response(varied_samples, measured_binning, truth_binning).variations
    return [counts[name] for name in variations]
