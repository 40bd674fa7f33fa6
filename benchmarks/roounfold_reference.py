"""Run the same script with RooUnfold's C++ library and with `hepunfold.roounfold`."""

from functools import cache

from benchmarks.harness import time_in_fork

REFERENCE_NAME = "RooUnfold"
CLASS_BY_METHOD = {
    "ibu": "RooUnfoldBayes",
    "invert": "RooUnfoldInvert",
    "bin_by_bin": "RooUnfoldBinByBin",
    "svd": "RooUnfoldSvd",
    "tikhonov": "RooUnfoldTUnfold",
    "ids": "RooUnfoldIds",
    "gp": "RooUnfoldGP",
}
# The values of RooUnfolding::ErrorTreatment.
COVARIANCE = 2
TOY_COVARIANCE = 4


@cache
def import_roounfold():
    """Return PyROOT with libRooUnfold loaded. Raise ImportError if either is missing."""
    import ROOT

    if not ROOT.gSystem.FindDynamicLibrary(ROOT.TString("libRooUnfold"), True):
        raise ImportError("libRooUnfold is not on the library path.")
    ROOT.gSystem.Load("libRooUnfold")
    ROOT.TH1.AddDirectory(False)
    ROOT.gErrorIgnoreLevel = ROOT.kError
    return ROOT


def convert_to_root(histogram):
    axis_arguments = [argument for axis in histogram.axes for argument in (len(axis), 0.0, 1.0)]
    converted = getattr(import_roounfold(), f"TH{histogram.ndim}D")("", "", *axis_arguments)
    converted.SetContent(histogram.values(flow=True).flatten(order="F"))
    return converted


def convert_inputs(histograms):
    """Return a C++ RooUnfoldResponse and the data, given (measured, truth, migration, data)."""
    *response_histograms, data = map(convert_to_root, histograms)
    return import_roounfold().RooUnfoldResponse(*response_histograms), data


def run_script(package, method, response, data, options):
    """Unfold with the classes of `package`, given the equivalent options of `Unfolder`."""
    regularization = [options[name] for name in ("iterations", "k") if name in options]
    unfolding = getattr(package, CLASS_BY_METHOD[method])(response, data, *regularization)
    unfolding.SetVerbose(0)
    unfolding.SetNToys(1000)
    unfolding.IncludeSystematics(int(options.get("response_errors") is not None))
    if options.get("errors", "analytic") is None:
        return unfolding.Vunfold()
    return unfolding.Eunfold(TOY_COVARIANCE if options.get("errors") == "toys" else COVARIANCE)


def time_roounfold(method, options, problems, warm_up_problem):
    """Time the script on each of `problems`. PyROOT compiles each call during the warm-up."""
    root = import_roounfold()
    inputs = list(map(convert_inputs, problems))
    return time_in_fork(
        lambda: [run_script(root, method, response, data, options) for response, data in inputs],
        warm_up=lambda: run_script(root, method, *convert_inputs(warm_up_problem), options),
    )
