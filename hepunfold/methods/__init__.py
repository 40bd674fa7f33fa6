"""The registry of unfolding methods."""

from importlib import import_module

from hepunfold.errors import check_choice
from hepunfold.methods.base import Method

# Each class is in the module named after its method, which is imported on first use.
METHODS = {
    "npu": "NeuralPosterior",
    "fbu": "FullyBayesian",
    "profile": "Profile",
    "ibu": "IterativeBayes",
    "invert": "Invert",
    "bin_by_bin": "BinByBin",
    "svd": "Svd",
    "tikhonov": "Tikhonov",
    "ids": "Ids",
    "gp": "GaussianProcess",
    "wiener_svd": "WienerSvd",
}


def get_method_class(name: str) -> type[Method]:
    """Import and return the class of the method `name`."""
    check_choice("method", name, METHODS)
    return getattr(import_module(f"{__name__}.{name}"), METHODS[name])
