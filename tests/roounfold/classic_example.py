"""A script in the style of RooUnfold's first example. Only its import refers to hepunfold."""

from ROOT import TH1D, TCanvas, gRandom, gROOT, std

from hepunfold.roounfold import RooUnfold, RooUnfoldBayes, RooUnfoldResponse


def simulate_detector(x):
    """Return the measured value of `x`, or None for a miss."""
    if gRandom.Rndm() > 0.3 + 0.7 * (x + 10) / 20:
        return None
    return x + gRandom.Gaus(-2.5, 0.2)


gROOT.SetBatch(True)
response = RooUnfoldResponse(40, -10.0, 10.0)
for _ in range(100000):
    truth = gRandom.BreitWigner(0.3, 2.5)
    measured = simulate_detector(truth)
    if measured is None:
        response.Miss(truth)
    else:
        response.Fill(measured, truth)

truth_histogram = TH1D("true", "Test Truth", 40, -10.0, 10.0)
data_histogram = TH1D("meas", "Test Measured", 40, -10.0, 10.0)
for _ in range(10000):
    truth = gRandom.Gaus(0.0, 2.0)
    truth_histogram.Fill(truth)
    measured = simulate_detector(truth)
    if measured is not None:
        data_histogram.Fill(measured)

unfolding = RooUnfoldBayes(response, data_histogram, 4)
unfolded_histogram = unfolding.Hunfold(RooUnfold.kCovariance)
unfolding.PrintTable(std.cout, truth_histogram)

canvas = TCanvas()
unfolded_histogram.Draw()
data_histogram.Draw("SAME")
truth_histogram.SetLineColor(8)
truth_histogram.Draw("SAME")
canvas.SaveAs("example.pdf")
