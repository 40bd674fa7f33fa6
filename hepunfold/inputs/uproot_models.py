"""Models for the ROOT classes with custom streamers that uproot cannot deserialize by itself.

uproot derives the C++ class name from the name of each model.
"""

import struct
from typing import Any

import numpy as np
import uproot

# fNrows, fNcols, fRowLwb, fColLwb, fNelems, fNrowIndex and fTol of TMatrixTBase<float>.
_FLOAT_MATRIX_HEADER = struct.Struct(">6if")


class Model_TQObject(uproot.model.Model):
    """A base class of TPad. Its streamer writes nothing, not even a version."""

    def read_numbytes_version(self, chunk: Any, cursor: Any, context: Any) -> None:
        """Read no header."""

    def read_members(self, chunk: Any, cursor: Any, context: Any, file: Any) -> None:
        """Read no members."""


class Model_TCanvas(uproot.model.Model):
    """A TCanvas, reduced to its base class TPad."""

    def read_members(self, chunk: Any, cursor: Any, context: Any, file: Any) -> None:
        """Read the TPad, and skip the window settings that follow it."""
        pad_class = file.class_named("TPad")
        self._bases.append(pad_class.read(chunk, cursor, context, file, self._file, self._parent))
        cursor.move_to(self._cursor.index + self._num_bytes)


class Model_TMatrixTSym_3c_float_3e_(uproot.model.Model):
    """A TMatrixFSym, with the members that uproot gives a TMatrixDSym."""

    def read_members(self, chunk: Any, cursor: Any, context: Any, file: Any) -> None:
        """Read the base class, then the upper triangle, which the byte count does not include."""
        object_class = file.class_named("TObject")
        self._bases.append(object_class.read(chunk, cursor, context, file, self._file, self))
        row_count, column_count, *_ = cursor.fields(chunk, _FLOAT_MATRIX_HEADER, context)
        elements = cursor.array(chunk, row_count * (row_count + 1) // 2, np.dtype(">f4"), context)
        self._members.update(fNrows=row_count, fNcols=column_count, fElements=elements)
        self._num_bytes += elements.nbytes


def register_models() -> None:
    """Add the models to uproot's registry, unless it has its own."""
    uproot.classes.setdefault("TQObject", Model_TQObject)
    uproot.classes.setdefault("TCanvas", Model_TCanvas)
    uproot.classes.setdefault("TMatrixTSym<float>", Model_TMatrixTSym_3c_float_3e_)
