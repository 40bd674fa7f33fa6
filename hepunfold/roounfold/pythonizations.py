"""Make PyROOT's directories and keys accept and return this package's `RooUnfoldResponse`."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from hepunfold.inputs.root_objects import import_pyroot
from hepunfold.outputs.roounfold_response import CLASS_NAME
from hepunfold.roounfold.response import RooUnfoldResponse
from hepunfold.roounfold.root_keys import open_memory_file, read_key, write_key


def register_pythonizations() -> None:
    """Install the methods now if ROOT is imported, and otherwise as soon as it is."""
    if sys.modules.get("ROOT"):
        _install_methods()
    else:
        sys.meta_path.insert(0, _RootImportHook())


class _RootImportHook:
    """A module finder that calls `_install_methods` after the module ROOT has been executed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == "ROOT" else None
        if spec is None or spec.loader is None:
            return None
        exec_module = spec.loader.exec_module

        def exec_and_install(module: ModuleType) -> None:
            exec_module(module)
            _install_methods()

        spec.loader.exec_module = exec_and_install
        return spec


@cache
def _install_methods() -> None:
    pyroot = import_pyroot()
    # The classes of RooUnfold 2 and 3 have the same version, and ROOT renumbers the second one
    # that it sees. Register the one that `Write` stores before the script opens any file.
    with open_memory_file("response", RooUnfoldResponse(1, 0, 1).to_contents()):
        pass
    directory_class = pyroot.TDirectoryFile  # the base of TFile
    directory_class.Get = _wrap_get(directory_class.Get)
    directory_class.WriteObject = _wrap_write(directory_class.WriteObject)
    directory_class.WriteTObject = _wrap_write(directory_class.WriteTObject)
    if not hasattr(directory_class, "__getattr__"):  # older versions have one that calls `Get`
        directory_class.__getattr__ = _get_response_attribute
    pyroot.TKey.ReadObj = _wrap_read_object(pyroot.TKey.ReadObj)


def _wrap_write(write: Callable[..., int]) -> Callable[..., int]:
    def write_object(directory: Any, obj: object, *arguments: Any, **keywords: Any) -> int:
        if isinstance(obj, RooUnfoldResponse):
            return _write_response(directory, obj, *arguments, **keywords)
        return write(directory, obj, *arguments, **keywords)

    return write_object


def _write_response(
    directory: Any, response: RooUnfoldResponse, name: str = "", option: str = "", bufsize: int = 0
) -> int:
    return write_key(directory, str(name or response.name), response.to_contents(), option or "")


def _wrap_get(get: Callable[..., object]) -> Callable[..., object]:
    def get_object(directory: Any, namecycle: str) -> object:
        key = _find_key(directory, str(namecycle))
        return _read_response(key) if _is_response_key(key) else get(directory, namecycle)

    return get_object


def _get_response_attribute(directory: Any, name: str) -> object:
    key = directory and directory.GetKey(name)
    if key and key.GetClassName() == CLASS_NAME:
        return directory[name]
    raise AttributeError(f"{type(directory).__name__!r} object has no attribute {name!r}")


def _wrap_read_object(read: Callable[..., object]) -> Callable[..., object]:
    def read_object(key: Any) -> object:
        return _read_response(key) if _is_response_key(key) else read(key)

    return read_object


def _find_key(directory: Any, namecycle: str) -> Any:
    """Return the TKey of ``"dir/name;cycle"``, or a false value if there is none."""
    path, _, cycle = namecycle.partition(";")
    parent_path, separator, name = path.rpartition("/")
    parent = directory.GetDirectory(parent_path + separator) if separator else directory
    return parent and parent.GetKey(name, *([int(cycle)] if cycle.isdigit() else []))


def _is_response_key(key: Any) -> bool:
    """Return True for the key of a response, unless the C++ library is loaded to read it."""
    if not key or key.GetClassName() != CLASS_NAME:
        return False
    return not import_pyroot().TClass.GetClass(CLASS_NAME).IsLoaded()


def _read_response(key: Any) -> RooUnfoldResponse:
    return RooUnfoldResponse.from_stored(read_key(key), use_pyroot=True)
