"""Read and validate the covariance of the data."""

import numpy as np

from hepunfold.binning.cells import rebin_covariance, strip_flow_cells
from hepunfold.errors import InputError
from hepunfold.inputs.converters import read_histogram
from hepunfold.inputs.covariance_order import ChannelData, align_labels, convert_to_c_order
from hepunfold.inputs.root_files import resolve_object
from hepunfold.inputs.root_objects import is_root_object
from hepunfold.linalg import split_covariance, symmetrize_matrix
from hepunfold.typing import Array, HistogramLike

# The rounding error of correlations that were stored as float32 or printed in a table.
CORRELATION_ATOL = 1e-5


def read_covariance(
    source: HistogramLike,
    bin_count: int,
    target_bins: Array | None = None,
    channels: ChannelData = (),
) -> Array:
    """Return a validated, symmetric covariance over `bin_count` flat measured bins.

    Parameters
    ----------
    source
        An array, a 2D histogram or a ROOT matrix.
    bin_count
        The number of measured bins.
    target_bins
        The measured bin of each bin of the data, or `bin_count` for one outside the measured
        range. A matrix over the bins of the data is merged into the measured bins.
    channels
        The data that the matrix describes. Their labels and variances identify its bin order.
    """
    target_bins = np.arange(bin_count) if target_bins is None else target_bins
    data_bin_count = target_bins.size
    valid_shapes = (data_bin_count, data_bin_count), (bin_count, bin_count)

    resolved = resolve_object(source)
    histogram = align_labels(read_histogram(resolved, "covariance"), channels)
    includes_flow = histogram.sumw.shape in valid_shapes and not histogram.is_array
    cov = histogram.sumw if includes_flow else strip_flow_cells(histogram.sumw)
    if cov.shape not in valid_shapes:
        raise InputError(
            f"The covariance has shape {cov.shape}, but there are {bin_count} measured bins. "
            f"Pass a {data_bin_count} by {data_bin_count} matrix over data.ravel()."
        )
    _validate_covariance(cov)
    cov = convert_to_c_order(cov, channels, is_root_object(resolved))
    if len(cov) == data_bin_count:
        cov = rebin_covariance(cov, target_bins, bin_count)
    return symmetrize_matrix(cov)


def _validate_covariance(cov: Array) -> None:
    """Check symmetry and positivity on the correlations, which are independent of the units."""
    variances = np.diag(cov)
    if np.any(variances < 0):
        raise InputError(
            f"The covariance is not positive: the variance of bin {variances.argmin()} is "
            f"negative ({variances.min():g}). Check how it was computed."
        )
    correlation, sigma = split_covariance(cov)
    asymmetry = np.abs(correlation - correlation.T).max()
    if asymmetry > CORRELATION_ATOL:
        raise InputError(
            f"The covariance is not symmetric: its correlations differ from their transpose by "
            f"up to {asymmetry:.3g}. Pass the full matrix."
        )
    has_covariance_without_variance = cov[sigma == 0].any() or cov[:, sigma == 0].any()
    if has_covariance_without_variance or not _is_positive_semidefinite(correlation):
        raise InputError(
            "The covariance is not positive semi-definite: a linear combination of bins has a "
            "negative variance. Check how it was computed, and store it at full precision."
        )


def _is_positive_semidefinite(correlation: Array) -> bool:
    try:
        np.linalg.cholesky(correlation + CORRELATION_ATOL * np.eye(len(correlation)))
    except np.linalg.LinAlgError:
        return False
    return True
