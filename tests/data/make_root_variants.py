"""Write root_variants.root next to this script. The tests only read the output.

Requires PyROOT. `tests/inputs/test_pyroot_objects.py` compares random objects with ROOT itself.
"""

import os
from array import array
from pathlib import Path

import numpy as np
import ROOT

MATRIX = np.array([[4.0, 1.0, 0.0], [1.0, 5.0, 0.25], [0.0, 0.25, 6.0]])


def create_spectrum(name, content):
    """Return a TH1D with the contents (content, 2 content)."""
    histogram = ROOT.TH1D(name, "", 2, 0, 2)
    histogram.SetBinContent(1, content)
    histogram.SetBinContent(2, 2 * content)
    ROOT.SetOwnership(histogram, False)
    return histogram


def write_nested_containers(file):
    """Write lists in a directory, and a canvas with pads, a stack, a legend and a graph."""
    outer, inner, leaves = ROOT.TList(), ROOT.THashList(), ROOT.TObjArray(4)
    inner.SetName("jets")
    leaves.SetName("leaves")
    leaves.AddAt(create_spectrum("pt", 1), 2)
    inner.Add(leaves)
    for name, content in [("pt/eta", 2), ("twice", 3), ("twice", 4)]:
        inner.Add(create_spectrum(name, content))
    outer.Add(inner)
    outer.Add(create_spectrum("pt", 5))
    file.mkdir("task").WriteTObject(outer, "output")

    canvas = ROOT.TCanvas("canvas")
    canvas.Divide(2)
    canvas.cd(1)
    first = create_spectrum("first", 6)
    first.Draw()
    first.Draw("E same")
    legend = ROOT.TLegend()
    legend.AddEntry(first, "first")
    legend.Draw()
    graph = ROOT.TGraphErrors(2)
    graph.Draw("same")
    canvas.cd(2)
    stack = ROOT.THStack("stack", "")
    stack.Add(create_spectrum("second", 7))
    stack.Draw()
    canvas.Update()
    canvas.Write()


def write_matrices():
    """Write MATRIX in the classes that root_objects.root lacks."""
    dense = ROOT.TMatrixF(3, 3, MATRIX.astype("f4"))
    dense.Write("TMatrixF")
    ROOT.TMatrixDSym(3, MATRIX).Write("TMatrixDSym")
    ROOT.TMatrixTSparse["float"](dense).Write("TMatrixFSparse")
    ROOT.TVectorD(3, MATRIX[0]).Write("TVectorD")


def write_buffered_histograms():
    """Write weighted entries that are in fBuffer, with and without axis limits."""
    plane = ROOT.TH2D("buffered_2d", "", 2, 0, 2, 2, 0, 2)
    volume = ROOT.TH3D("buffered_3d", "", 2, 0, 2, 2, 0, 2, 2, 0, 2)
    unbounded = ROOT.TH1D("buffered_without_limits", "", 2, 0, 0)
    for histogram in (plane, volume, unbounded):
        histogram.SetBuffer(100)
        for point in [(0.5, 1.5, 1.5), (0.5, 1.5, 1.5), (2.0, -1.0, 0.5)]:
            histogram.Fill(*point[: histogram.GetDimension()], 3.0)
        histogram.Write()


def write_labelled_histograms():
    """Write labels with spare bins, on some bins only, twice, and on a THnSparse."""
    labels_by_name = {"spare": ["b", "a", "", ""], "partial": ["a", "", "b"], "twice": ["a", "a"]}
    for name, labels in labels_by_name.items():
        histogram = ROOT.TH1D(f"labels_{name}", "", len(labels), 0, len(labels))
        for index, label in enumerate(labels, 1):
            if label:
                histogram.GetXaxis().SetBinLabel(index, label)
            if label or name == "partial":
                histogram.SetBinContent(index, 10 * index)
        histogram.Write()
    sparse = ROOT.THnSparseD(
        "labels_sparse", "", 1, array("i", [2]), array("d", [0]), array("d", [2])
    )
    for index, label in enumerate("ba", 1):
        sparse.GetAxis(0).SetBinLabel(index, label)
        sparse.Fill(array("d", [index - 0.5]), 10 * index)
    sparse.Write()


if __name__ == "__main__":
    ROOT.gROOT.SetBatch(True)
    ROOT.TH1.AddDirectory(False)
    os.chdir(Path(__file__).parent)  # TFile stores the path that it is given.
    with ROOT.TFile("root_variants.root", "RECREATE") as output_file:
        write_nested_containers(output_file)
        write_matrices()
        write_buffered_histograms()
        write_labelled_histograms()
