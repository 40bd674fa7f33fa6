"""The fixture of the tests that compare with the C++ RooUnfold."""

import pytest


@pytest.fixture
def roounfold_library():
    pyroot = pytest.importorskip("ROOT")
    if not pyroot.gSystem.FindDynamicLibrary(pyroot.TString("libRooUnfold"), True):
        pytest.skip("libRooUnfold is not on the library path")
    pyroot.gSystem.Load("libRooUnfold")
