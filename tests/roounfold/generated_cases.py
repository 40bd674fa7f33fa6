"""A simulated response and data in the form that the RooUnfold classes take."""

import hist

from hepunfold import roounfold as ru
from tests.cases.classical import draw_cells, draw_data

CELLS = draw_cells(fake_ratio=0)
DATA = draw_data(CELLS)


def build_roounfold_response(cells=CELLS):
    measured_axis, truth_axis = (hist.axis.Regular(size - 1, 0, 1) for size in cells.shape)
    measured = hist.Hist(measured_axis, data=cells[:-1].sum(1))
    truth = hist.Hist(truth_axis, data=cells[:, :-1].sum(0))
    migration = hist.Hist(measured_axis, truth_axis, data=cells[:-1, :-1])
    return ru.RooUnfoldResponse(measured, truth, migration, "name", "title")
