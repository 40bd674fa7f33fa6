"""The result of a chi-square test."""

from typing import Self

import numpy as np

MIN_PRINTED_P_VALUE = 1e-12  # about 7 sigma, far beyond the accuracy of any approximation


class Chi2(float):
    """A chi-square, which also has its degrees of freedom `ndf` and its `p_value`."""

    ndf: float

    def __new__(cls, value: float, ndf: float = 0) -> Self:
        """Attach the degrees of freedom to a value."""
        chi2 = super().__new__(cls, value)
        chi2.ndf = ndf
        return chi2

    @property
    def p_value(self) -> float:
        """The probability of a larger value; NaN without degrees of freedom."""
        from scipy.special import chdtrc

        return float(chdtrc(self.ndf, self)) if self.ndf > 0 else np.nan


def format_chi2(chi2: float, ndf: float, p_value: float) -> str:
    """Format a chi-square with its degrees of freedom and p-value."""
    p_text = (
        f"p = {p_value:.2g}" if p_value >= MIN_PRINTED_P_VALUE else f"p < {MIN_PRINTED_P_VALUE:g}"
    )
    return f"chi2 / ndf = {chi2:.1f} / {round(ndf, 1):g}, {p_text}"
