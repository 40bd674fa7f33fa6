"""RooUnfold's enumerations, and the namespace `RooUnfolding` that contains them."""

from typing import ClassVar

from hepunfold.roounfold.converters import convert_to_template


class _LegacyErrorTreatment(int):
    """A constant of RooUnfold 2, which is distinguished from an equal one of 3 by its identity."""


class TUnfold:
    """The regularization modes of `RooUnfoldTUnfold`."""

    kRegModeNone, kRegModeSize, kRegModeDerivative, kRegModeCurvature = range(4)


class RooUnfolding:
    """RooUnfold's constants, which every algorithm class inherits."""

    kNone, kBayes, kSVD, kBinByBin, kTUnfold, kInvert, kIDS, kGP, kPoisson, kNPU = range(10)
    kDefault, kNoError, kErrors, kCovariance, kErrorsToys, kCovToys = range(-1, 5)
    # 3 selects the full toy covariance in RooUnfold 2, but only its diagonal in RooUnfold 3.
    kCovToy = _LegacyErrorTreatment(3)
    kNoSystematics, kNoStatistics, kGammas, kAlphas, kAll = range(5)
    kBiasSD, kBiasSDM, kBiasRMS = range(3)

    convertTH1 = staticmethod(convert_to_template)

    Algorithm: ClassVar[type[_Enumeration]]
    ErrorTreatment: ClassVar[type[_Enumeration]]
    SystematicsTreatment: ClassVar[type[_Enumeration]]
    BiasError: ClassVar[type[_Enumeration]]


class _Enumeration(int, RooUnfolding):
    """A C++ enumeration type, for ``ErrorTreatment.kErrors`` and ``ErrorTreatment(1)``."""


RooUnfolding.Algorithm = RooUnfolding.ErrorTreatment = _Enumeration
RooUnfolding.SystematicsTreatment = RooUnfolding.BiasError = _Enumeration
