"""The replacement for ``import RooUnfold`` in a script that uses ``ROOT.RooUnfoldBayes``.

Importing this module adds the classes of `hepunfold.roounfold` to PyROOT's namespace.
"""

import ROOT

from hepunfold import roounfold

for _name in roounfold.__all__:
    if _name == "TUnfold" and hasattr(ROOT, _name):  # ROOT's class has the same constants
        continue
    # `setattr` on PyROOT's module would forward the assignment to the C++ global namespace.
    ROOT.__dict__[_name] = getattr(roounfold, _name)
