"""Real ROOT draws the saved histograms."""

import hist
import numpy as np
import pytest

import hepunfold as hu
from tests.outputs.test_root_histograms import unfold_with_unmeasured_bin

ROOT = pytest.importorskip("ROOT")

LABEL = (
    r"$\frac{p_\mathrm{T}^\mu}{m_{t\bar t}} \cdot \langle\Delta R\rangle \sim \ell$ [GeV$^{-1}$]"
)


@pytest.mark.parametrize(
    "axis",
    [
        hist.axis.Variable([-np.inf, 0, 50, np.inf], label=LABEL),
        hist.axis.StrCategory(["ee", r"$e\mu$", r"$\mu\mu$"], label=LABEL),
    ],
)
def test_root_draws_saved_histograms(tmp_path, capfd, axis):
    result = unfold_with_unmeasured_bin(axis)
    hu.save(result, tmp_path / "result.root")
    ROOT.gROOT.SetBatch(True)
    capfd.readouterr()

    with ROOT.TFile.Open(str(tmp_path / "result.root")) as file:
        assert file["unfolded"].Integral() == pytest.approx(750 + 1125)
        for key, option in (("unfolded", "E"), ("covariance", "COLZ")):
            canvas = ROOT.TCanvas(key)
            file[key].Draw(option)
            canvas.Print(str(tmp_path / f"{key}.png"))
            assert np.isfinite([canvas.GetUxmin(), canvas.GetUxmax(), canvas.GetUymax()]).all()
            assert np.isfinite([file[key].GetMean(), file[key].GetMaximum()]).all()
            assert file[key].GetXaxis().GetTitle().startswith("#frac{p_{T}^{#mu}}")
            canvas.Close()

    assert [line for line in capfd.readouterr().err.splitlines() if "Info in" not in line] == []
