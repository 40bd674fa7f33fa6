"""Write and read a RooUnfoldResponse in a PyROOT directory, without RooUnfold's library.

ROOT cannot instantiate the class, so it only transfers the bytes, and uproot interprets them.
"""

import ctypes
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uproot

from hepunfold.errors import InputError
from hepunfold.inputs.root_objects import import_pyroot
from hepunfold.outputs.roounfold_response import RooUnfoldContents, check_class_layout
from hepunfold.typing import UprootModel

ERROR_LEVEL = 3000  # ROOT's kError: as `gErrorIgnoreLevel`, it suppresses warnings only


def write_key(directory: Any, name: str, contents: RooUnfoldContents, option: str = "") -> int:
    """Write `contents` like ``directory.WriteTObject``, and return the number of bytes."""
    pyroot, file = import_pyroot(), directory.GetFile()
    if not (file and directory.IsWritable()):
        raise InputError(
            f"Cannot write the response {name!r}: the directory {directory.GetName()!r} is not in "
            'a writable file. Open a TFile with "RECREATE" or "UPDATE", and call its cd().'
        )
    with _open_with_uproot(file) as root_file:
        check_class_layout(root_file, file.GetName())
    old_key = directory.GetKey(name)
    with open_memory_file(name, contents) as source:
        if old_key and "overwrite" in option.lower():
            old_key.Delete()
        key = pyroot.TKey(directory, source.GetListOfKeys().First(), 0)
        pyroot.SetOwnership(key, False)  # the constructor added it to the directory
        file.SumBuffer(key.GetObjlen())
        byte_count = key.WriteFile(0)
        if byte_count <= 0 or file.TestBit(pyroot.TFile.kWriteError):
            raise OSError(f"Cannot write the response {name!r} to {file.GetName()!r}.")
        for streamer in source.GetStreamerInfoCache():
            root_class = pyroot.TClass.GetClass(streamer.GetName())
            root_class.GetStreamerInfo(streamer.GetClassVersion()).ForceWriteInfo(file, True)
    if old_key and "writedelete" in option.lower() and "overwrite" not in option.lower():
        old_key.Delete()
    return byte_count


def read_key(key: Any) -> UprootModel:
    """Return the object of a TKey as uproot deserializes it."""
    with _open_with_uproot(key.GetFile()) as root_file:
        start = key.GetSeekKey()
        chunk = root_file.chunk(start, start + key.GetKeylen())
        cursor = uproot.source.cursor.Cursor(start)
        return uproot.reading.ReadOnlyKey(chunk, cursor, {}, root_file, root_file, True).get()


@contextmanager
def open_memory_file(name: str, contents: RooUnfoldContents) -> Iterator[Any]:
    """Yield a TMemFile with `contents` under the key `name`. ROOT registers its class layouts."""
    pyroot, stream = import_pyroot(), io.BytesIO()
    with uproot.recreate(stream) as root_file:
        root_file[name] = contents.to_model()
        buffer = stream.getvalue()
    level = pyroot.gErrorIgnoreLevel
    with pyroot.TDirectory.TContext():
        pyroot.gErrorIgnoreLevel = max(level, ERROR_LEVEL)  # for "no dictionary for class"
        try:
            file = pyroot.TMemFile("hepunfold", buffer, len(buffer), "READ")
        finally:
            pyroot.gErrorIgnoreLevel = level
        try:
            yield file
        finally:
            file.Close()


def _open_with_uproot(file: Any) -> uproot.ReadOnlyFile:
    if file.IsWritable():  # ROOT otherwise writes the class layouts when it closes the file
        file.WriteStreamerInfo()
        file.WriteHeader()
    return uproot.ReadOnlyFile(_TFileStream(file), object_cache=None, array_cache=None)


class _TFileStream(io.RawIOBase):
    """The bytes of an open TFile, which may be remote or in memory."""

    def __init__(self, file: Any) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.GetEND())[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining_size = self._file.GetEND() - self._position
        size = remaining_size if size < 0 else min(size, remaining_size)
        buffer = ctypes.create_string_buffer(size)
        if size and self._file.ReadBuffer(buffer, self._position, size):
            raise OSError(f"Cannot read {size} bytes from {self._file.GetName()!r}.")
        self._position += size
        return buffer.raw
