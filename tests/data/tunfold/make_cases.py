"""Write cases.root and expected.json. Needs PyROOT with TUnfold; see README.md."""

import json
from pathlib import Path

import numpy as np
import ROOT

ROOT.gErrorIgnoreLevel = ROOT.kError
ROOT.TH1.SetDefaultSumw2()
ROOT.gSystem.Load("libRooUnfold")  # contains TUnfold
TUnfold, Density, Binning = ROOT.TUnfoldV17, ROOT.TUnfoldDensityV17, ROOT.TUnfoldBinningV17

# PyROOT cannot pass a null `const char*`, which selects all nodes.
ROOT.gInterpreter.Declare("""
TUnfoldDensityV17* create_density(TH2* migration, int mode, int density, TUnfoldBinningV17* truth,
                                  TUnfoldBinningV17* measured, const char* node,
                                  const char* steering) {
  return new TUnfoldDensityV17(
      migration, TUnfoldV17::kHistMapOutputHoriz, TUnfoldV17::ERegMode(mode),
      TUnfoldV17::kEConstraintArea, TUnfoldDensityV17::EDensityMode(density), truth, measured,
      *node ? node : nullptr, steering);
}""")

DIRECTORY = Path(__file__).parent
HORIZONTAL = TUnfold.kHistMapOutputHoriz
MISSED = -1e3  # a measured value in the underflow, which is where TUnfold expects the misses
rng = np.random.default_rng(11)
output_file = ROOT.TFile(str(DIRECTORY / "cases.root"), "RECREATE")
ROOT.TH1.AddDirectory(False)
expected = {}


def store_histogram(name, edges, *columns, weight=1.0):
    """Fill and write a TH1D, or a TH2D with the truth on x."""
    axes = [item for axis in edges for item in (len(axis) - 1, np.array(axis, dtype=float))]
    histogram = (ROOT.TH1D if len(edges) == 1 else ROOT.TH2D)(name, "", *axes)
    histogram.FillN(len(columns[0]), *columns, np.ones(len(columns[0])) * weight)
    output_file.WriteObject(histogram, name)
    return histogram


def smear(truth, resolution, shift=0.0, efficiency=0.8):
    measured = rng.normal(truth + shift, resolution)
    return np.where(rng.random(truth.size) < efficiency, measured, MISSED)


def record_result(name, unfold, truth_bins, measured_count, sources=()):
    """Record the output in the truth bins with the TUnfold bin numbers `truth_bins`."""
    size = max(truth_bins) + 3

    def read_vector(getter, bins):
        histogram = ROOT.TH1D("vector", "", max(size, measured_count), 0, 1)
        getter(histogram)
        return [histogram.GetBinContent(index) for index in bins]

    def read_errors(getter):
        histogram = ROOT.TH2D("matrix", "", size, 0, 1, size, 0, 1)
        getter(histogram)
        return [histogram.GetBinContent(index, index) ** 0.5 for index in truth_bins]

    entry = {
        "tau": unfold.GetTau(),
        "chi2A": unfold.GetChi2A(),
        "chi2L": unfold.GetChi2L(),
        "values": read_vector(lambda h: TUnfold.GetOutput(unfold, h), truth_bins),
        "folded": read_vector(
            lambda h: TUnfold.GetFoldedOutput(unfold, h), range(1, measured_count + 1)
        ),
        "rho_average": unfold.GetRhoAvg(),
        "rho_maximum": unfold.GetRhoMax(),
        "errors": {"data": read_errors(lambda h: TUnfold.GetEmatrix(unfold, h))},
    }
    if isinstance(unfold, Density):
        base = Density.__bases__[0]
        entry["errors"] = {
            "data": read_errors(lambda h: base.GetEmatrixInput(unfold, h)),
            "response": read_errors(lambda h: base.GetEmatrixSysUncorr(unfold, h)),
            "total": read_errors(lambda h: base.GetEmatrixTotal(unfold, h)),
        }
        for source in sources:
            is_background = source.startswith("background")
            getter = (
                base.GetEmatrixSysBackgroundScale if is_background else base.GetEmatrixSysSource
            )
            entry["errors"][source] = read_errors(lambda h, g=getter, s=source: g(unfold, h, s))
    expected[name] = entry


def scan_l_curve(unfold, point_count, low=0.0, high=0.0):
    unfold.ScanLcurve(point_count, low, high, ROOT.nullptr)


def draw_resonance(count, mass, width, fraction=0.4):
    peak = mass + width * rng.standard_cauchy(count)
    truth = np.where(rng.random(count) < fraction, peak, rng.exponential(4, count))
    return truth[truth > 0]


def run_case_1():
    """A background with a scale error, a varied matrix and a populated truth overflow."""
    edges = np.linspace(0, 10, 21), np.linspace(0, 10, 51)
    truth = draw_resonance(200_000, 4.0, 0.5)
    migration = store_histogram("migration1", edges, truth, smear(truth, 0.3), weight=0.1)
    truth = draw_resonance(100_000, 3.9, 0.6)
    varied = store_histogram("varied1", edges, truth, smear(truth, 0.34, 0.05), weight=0.1)
    background = store_histogram("background1", edges[1:], rng.uniform(0, 10, 20_000), weight=0.2)
    measured = np.append(smear(draw_resonance(20_000, 3.8, 0.4), 0.3), rng.uniform(0, 10, 4200))
    data = store_histogram("data1", edges[1:], measured)

    unfold = Density(migration, HORIZONTAL)
    unfold.SetInput(data)
    unfold.SubtractBackground(background, "background1", 1.0, 0.1)
    unfold.AddSysError(varied, "varied1", HORIZONTAL, Density.kSysErrModeMatrix)
    arguments = unfold, range(22), 50, ["background1", "varied1"]
    unfold.DoUnfold(0.003)
    record_result("1 fixed", *arguments)
    scan_l_curve(unfold, 30)
    record_result("1 l_curve", *arguments)
    scan_l_curve(unfold, 20, 1e-4, 0.1)
    record_result("1 l_curve range", *arguments)


def run_case_2():
    """Curvature on both sides of a peak, size within it, and one further condition."""
    edges = np.linspace(0, 10, 21), np.linspace(0, 10, 41)
    truth = draw_resonance(200_000, 4.0, 0.2)
    migration = store_histogram("migration2", edges, truth, smear(truth, 0.3), weight=0.1)
    data = store_histogram("data2", edges[1:], smear(draw_resonance(20_000, 3.8, 0.15), 0.3))

    unfold = TUnfold(migration, HORIZONTAL, TUnfold.kRegModeNone)
    unfold.RegularizeBins(1, 1, 6, TUnfold.kRegModeCurvature)
    unfold.RegularizeBins(11, 1, 10, TUnfold.kRegModeCurvature)
    unfold.RegularizeSize(8, 0.1)
    unfold.RegularizeDerivative(6, 11, 0.5)
    unfold.SetInput(data, 1.2)
    unfold.DoUnfold(0.01)
    record_result("2 fixed", unfold, range(22), 40)
    scan_l_curve(unfold, 30)
    record_result("2 l_curve", unfold, range(22), 40)


def run_case_3():
    """Variable bins, both truth flow bins, two backgrounds and a varied matrix."""
    edges = [6, 8, 10, 13, 16, 20, 26, 35], np.geomspace(4, 45, 25)
    truth = 3 + rng.exponential(8, 200_000)
    migration = store_histogram("migration3", edges, truth, smear(truth, 0.12 * truth), weight=0.1)
    truth = 3 + rng.exponential(9, 200_000)
    varied = store_histogram("varied3", edges, truth, smear(truth, 0.13 * truth, 0.1), weight=0.1)
    first = store_histogram("background3a", edges[1:], rng.uniform(4, 45, 5000), weight=0.2)
    second = store_histogram("background3b", edges[1:], rng.exponential(10, 5000), weight=0.3)
    truth = 3 + rng.exponential(7.5, 20_000)
    measured = [smear(truth, 0.12 * truth), rng.uniform(4, 45, 1000), rng.exponential(10, 1600)]
    data = store_histogram("data3", edges[1:], np.concatenate(measured))

    size, derivative = TUnfold.kRegModeSize, TUnfold.kRegModeDerivative
    for name, mode, density, steering in [
        ("size", size, Density.kDensityModeBinWidth, "*[UOB]"),
        ("derivative", derivative, Density.kDensityModeBinWidth, "*[b]"),
        ("curvature", TUnfold.kRegModeCurvature, Density.kDensityModeBinWidth, "*[UOB]"),
        ("no density", TUnfold.kRegModeCurvature, Density.kDensityModeNone, "*[UB]"),
    ]:
        unfold = ROOT.create_density(
            migration, mode, density, ROOT.nullptr, ROOT.nullptr, "", steering
        )
        unfold.SetInput(data)
        unfold.SubtractBackground(first, "background3a", 1.0, 0.2)
        unfold.SubtractBackground(second, "background3b", 1.0, 0.1)
        unfold.AddSysError(varied, "varied3", HORIZONTAL, Density.kSysErrModeMatrix)
        arguments = unfold, range(9), 24, ["background3a", "background3b", "varied3"]
        unfold.DoUnfold(0.02)
        record_result(f"3 {name}", *arguments)
        scan_l_curve(unfold, 30)
        record_result(f"3 {name} l_curve", *arguments)


def run_case_4():
    """The area constraint on 100 events, with empty data bins."""
    edges = np.linspace(0, 10, 6), np.linspace(0, 10, 31)
    truth = rng.exponential(4, 100_000) % 10
    migration = store_histogram("migration4", edges, truth, smear(truth, 0.5), weight=0.002)
    data = store_histogram("data4", edges[1:], smear(rng.exponential(4, 100) % 10, 0.5))
    for name, constraint, inverse_error in [
        ("area", TUnfold.kEConstraintArea, 0.0),
        ("unconstrained", TUnfold.kEConstraintNone, 0.0),
        ("unit errors", TUnfold.kEConstraintArea, 1.0),
    ]:
        unfold = Density(migration, HORIZONTAL, TUnfold.kRegModeSize, constraint)
        unfold.SetInput(data, 0.0, inverse_error)
        unfold.DoUnfold(0.05)
        record_result(f"4 {name}", unfold, range(7), 30)
        scan_l_curve(unfold, 50)
        record_result(f"4 {name} l_curve", unfold, range(7), 30)


def run_case_5():
    """A TUnfoldBinning with a node of two axes, a node of one axis and an unconnected bin."""
    generator = Binning("generator")
    signal, control = generator.AddBinning("signal"), generator.AddBinning("control")
    other = generator.AddBinning("other", 1)
    signal.AddAxis("pt", 4, np.array([5.0, 7, 10, 15, 25]), True, True)
    signal.AddAxis("eta", 3, np.array([-2.0, -0.5, 0.5, 2]), False, False)
    control.AddAxis("mass", 4, np.array([0.0, 1, 3, 6, 10]), False, False)
    detector = Binning("detector")
    selected, sideband = detector.AddBinning("selected"), detector.AddBinning("sideband")
    selected.AddAxis("pt", 9, np.geomspace(4, 30, 10), False, True)
    selected.AddAxis("eta", 6, np.linspace(-2, 2, 7), False, False)
    sideband.AddAxis("mass", 10, np.linspace(0, 10, 11), False, False)
    for binning in (generator, detector):
        output_file.WriteObject(binning, binning.GetName())
    truth_count, measured_count = generator.GetEndBin() - 1, detector.GetEndBin() - 1

    def draw_bin_numbers(count, slope):
        rows = []
        for kind in rng.choice(3, count, p=[0.7, 0.2, 0.1]):
            pt, eta, mass = 3 + rng.exponential(slope), rng.uniform(-2, 2), 10 * rng.beta(2, 2)
            measured = selected.GetGlobalBinNumber(pt * rng.normal(1, 0.15), rng.normal(eta, 0.4))
            if kind == 0:
                truth = signal.GetGlobalBinNumber(pt, eta)
            elif kind == 1:
                truth = control.GetGlobalBinNumber(mass)
                measured = sideband.GetGlobalBinNumber(rng.normal(mass, 0.8))
            else:
                truth = other.GetStartBin()
                measured = selected.GetGlobalBinNumber(rng.uniform(4, 35), rng.normal(1, 0.3))
            rows.append((truth, measured if rng.random() < 0.8 else 0))
        return np.array(rows, dtype=float).T.copy()

    edges = np.arange(truth_count + 1) + 0.5, np.arange(measured_count + 1) + 0.5
    migration = store_histogram("migration5", edges, *draw_bin_numbers(60_000, 7), weight=0.2)
    data = store_histogram("data5", edges[1:], draw_bin_numbers(12_000, 6.5)[1])
    curvature, size = TUnfold.kRegModeCurvature, TUnfold.kRegModeSize
    for name, mode, region, steering in [
        ("curvature", curvature, "", "*[B]"),
        ("signal", curvature, "signal", "pt[UOB];eta[N]"),
        ("size", size, "", "*[UOB]"),
    ]:
        density = Density.kDensityModeBinWidth
        unfold = ROOT.create_density(
            migration, mode, density, generator, detector, region, steering
        )
        unfold.SetInput(data)
        arguments = unfold, range(1, truth_count + 1), measured_count
        unfold.DoUnfold(0.03)
        record_result(f"5 {name}", *arguments)
        for suffix, scan in [("mean", Density.kEScanTauRhoAvg), ("max", Density.kEScanTauRhoMax)]:
            unfold.ScanTau(30, 0.0, 0.0, ROOT.nullptr, scan)
            record_result(f"5 {name} {suffix}", *arguments)


for run_case in (run_case_1, run_case_2, run_case_3, run_case_4, run_case_5):
    run_case()
output_file.Close()
rounded = json.loads(json.dumps(expected), parse_float=lambda text: float(f"{float(text):.7g}"))
(DIRECTORY / "expected.json").write_text(json.dumps(rounded) + "\n")
print(TUnfold.GetTUnfoldVersion(), ROOT.__version__)
