"""RooUnfold's classes, methods and constants, under their 2.x and 3.x names.

With PyROOT histograms as inputs, the outputs are ROOT histograms, vectors and matrices; otherwise
they are `hist` and NumPy objects. Vectors and matrices are flattened as in RooUnfold, x fastest.
"""

from hepunfold.roounfold.algorithms import (
    RooUnfoldBayes,
    RooUnfoldBinByBin,
    RooUnfoldGP,
    RooUnfoldIds,
    RooUnfoldInvert,
    RooUnfoldNPU,
    RooUnfoldPoisson,
    RooUnfoldSvd,
    RooUnfoldTUnfold,
)
from hepunfold.roounfold.base import RooUnfold
from hepunfold.roounfold.constants import RooUnfolding, TUnfold
from hepunfold.roounfold.diagnostics import RooUnfoldErrors, RooUnfoldParms
from hepunfold.roounfold.pythonizations import register_pythonizations
from hepunfold.roounfold.response import RooUnfoldResponse

__all__ = [
    "RooUnfold",
    "RooUnfoldBayes",
    "RooUnfoldBinByBin",
    "RooUnfoldErrors",
    "RooUnfoldGP",
    "RooUnfoldIds",
    "RooUnfoldInvert",
    "RooUnfoldNPU",
    "RooUnfoldParms",
    "RooUnfoldPoisson",
    "RooUnfoldResponse",
    "RooUnfoldSvd",
    "RooUnfoldTUnfold",
    "RooUnfolding",
    "TUnfold",
]

register_pythonizations()

# For scripts with ``import hepunfold.roounfold as RooUnfold``.
New = RooUnfold.New
kNone = RooUnfolding.kNone
kBayes = RooUnfolding.kBayes
kSVD = RooUnfolding.kSVD
kBinByBin = RooUnfolding.kBinByBin
kTUnfold = RooUnfolding.kTUnfold
kInvert = RooUnfolding.kInvert
kIDS = RooUnfolding.kIDS
kGP = RooUnfolding.kGP
kPoisson = RooUnfolding.kPoisson
kNPU = RooUnfolding.kNPU
kDefault = RooUnfolding.kDefault
kNoError = RooUnfolding.kNoError
kErrors = RooUnfolding.kErrors
kCovariance = RooUnfolding.kCovariance
kErrorsToys = RooUnfolding.kErrorsToys
kCovToys = RooUnfolding.kCovToys
kCovToy = RooUnfolding.kCovToy
kNoSystematics = RooUnfolding.kNoSystematics
kNoStatistics = RooUnfolding.kNoStatistics
kGammas = RooUnfolding.kGammas
kAlphas = RooUnfolding.kAlphas
kAll = RooUnfolding.kAll
kBiasSD = RooUnfolding.kBiasSD
kBiasSDM = RooUnfolding.kBiasSDM
kBiasRMS = RooUnfolding.kBiasRMS
