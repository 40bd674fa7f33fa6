"""The chi-square between an estimate and a prediction."""

from dataclasses import replace

import numpy as np

from hepunfold.covariance import to_matrix, transform_covariance
from hepunfold.errors import InputError
from hepunfold.linalg import compute_chi2
from hepunfold.result.bootstrap import correct_chi2
from hepunfold.result.chi2 import Chi2
from hepunfold.result.combination import combine_estimates
from hepunfold.result.estimate import Estimate
from hepunfold.result.mappings import chain_mappings
from hepunfold.result.predictions import ConvertedPrediction
from hepunfold.systematics import REGULARIZATION_SOURCE
from hepunfold.typing import Array, BoolArray

PREDICTION_SOURCE = ""  # no source of a result has this name


def compute_prediction_chi2(
    estimate: Estimate,
    is_measured: BoolArray,
    prediction: ConvertedPrediction,
    smearing: Array | None = None,
) -> Chi2:
    """Return the chi-square over the measured bins, with the sum of both covariances.

    With `smearing`, the prediction is multiplied by it, and the regularization bias is omitted.
    """
    if prediction.mismatch:
        raise InputError(prediction.mismatch)

    def smear_spectra(spectra: Array) -> Array:
        spectra = spectra * is_measured
        return spectra if smearing is None else spectra @ smearing.T

    if (prediction_cov := prediction.cov) is not None:
        cov = transform_covariance(to_matrix(prediction_cov), smear_spectra)
        covariances = chain_mappings(estimate.covariance_by_source, {PREDICTION_SOURCE: cov})
        estimate = replace(estimate, covariance_by_source=covariances)
    omitted_source = None if smearing is None else REGULARIZATION_SOURCE
    cov = estimate.sum_covariances([name for name in estimate.sources if name != omitted_source])
    residuals = estimate.values - smear_spectra(np.nan_to_num(prediction.values))
    chi2 = compute_chi2(residuals[is_measured], cov[np.ix_(is_measured, is_measured)])
    return correct_chi2(Chi2(*chi2), estimate)


def smear_estimate(estimate: Estimate, smearing: Array | None) -> tuple[Estimate, Array | None]:
    """Return a result that serves as a prediction, multiplied by any `smearing`.

    Its own regularization bias remains, so with `smearing` that covariance is returned too.
    """
    if smearing is None:
        return estimate, None
    smeared = combine_estimates([estimate], [smearing.T], smearing @ estimate.values)
    return smeared, estimate.sum_covariances([REGULARIZATION_SOURCE])
