"""Write sparse_response.root next to this script: a THnSparse of 10,000 bins a side.

Requires PyROOT, as uproot cannot write a THnSparse. The benchmark only reads the output.
"""

from array import array
from pathlib import Path

import ROOT

from tests.cases.large import BandedProblem

BIN_COUNT = 10_000

problem = BandedProblem(BIN_COUNT, BIN_COUNT, event_count=1000)
with ROOT.TFile(str(Path(__file__).with_name("sparse_response.root")), "recreate", "", 109):
    limits = array("d", [0, 0]), array("d", problem.shape)
    migration = ROOT.THnSparseD("migration", "", 2, array("i", problem.shape), *limits)
    cells = problem.counts.tocoo()
    for row, column, count in zip(*cells.coords, cells.data, strict=True):
        migration.SetBinContent(array("i", [row + 1, column + 1]), count)
    migration.Write()
    for name, counts in {"truth": problem.truth_counts, "data": problem.draw_data()}.items():
        spectrum = ROOT.TH1D(name, "", BIN_COUNT, 0, BIN_COUNT)
        spectrum.SetContent(array("d", [0, *counts, 0]))
        spectrum.Write()
