"""Address the objects inside ROOT's collections and canvases by path, as in a directory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import uproot

from hepunfold.errors import InputError
from hepunfold.inputs.uproot_models import register_models

COLLECTION_CLASSES = "TList", "TObjArray"  # THashList derives from TList
COLLECTION_MEMBER_BY_CLASS = {"TPad": "fPrimitives", "THStack": "fHists", "TFolder": "fFolders"}
# These contain no objects, so a listing need not deserialize them.
LEAF_CLASS_PREFIXES = (
    *("TH1", "TH2", "TH3", "THn", "TProfile", "TGraph", "TMatrix", "TObjString"),
    *("TDirectory", "TTree", "TNtuple", "ROOT::"),
)
# Other objects in a container are not listed: a canvas stores about a thousand colors.
LISTED_CLASS_PREFIXES = (
    *("TH1", "TH2", "TH3", "THn", "TProfile", "TEfficiency", "TMatrix", "TVector"),
    *("RooUnfoldResponse", "TUnfoldBinning"),
)

register_models()


def read_object(directory: uproot.ReadOnlyDirectory, path: str) -> Any:
    """Return the object at `path`, which may lead through containers, or None if there is none."""
    first_name, _, remainder = path.strip("/").partition("/")
    try:
        parent = directory.key(first_name).get()
    except uproot.KeyInFileError:
        return None
    if not remainder:
        return parent
    if isinstance(parent, uproot.ReadOnlyDirectory):
        return read_object(parent, remainder)
    object_by_path = dict(_iterate_descendants(parent))
    if f"{remainder}[1]" in object_by_path and remainder not in object_by_path:
        raise InputError(
            f"{first_name!r} in {directory.file_path} has several objects named {remainder!r}. "
            f"Append the index of one, as in {remainder + '[0]'!r}."
        )
    return object_by_path.get(remainder)


def list_class_names(directory: uproot.ReadOnlyDirectory) -> dict[str, str]:
    """Return the C++ class, by path, of every key and of the possible inputs inside containers."""
    class_by_path = {}
    for key in directory.keys(cycle=False):
        class_by_path[key] = class_name = directory.key(key).classname()
        if class_name.startswith(LEAF_CLASS_PREFIXES):
            continue
        # An object that uproot cannot deserialize must not hide the others. Reading it raises.
        with suppress(Exception):
            for path, descendant in _iterate_descendants(directory.key(key).get()):
                if descendant.classname.startswith(LISTED_CLASS_PREFIXES):
                    class_by_path[f"{key}/{path}"] = descendant.classname
    return class_by_path


def _iterate_descendants(container: Any) -> Iterator[tuple[str, Any]]:
    """Yield the relative paths and the objects. Objects that share a name get an index."""
    children_by_name: dict[str, dict[int, Any]] = defaultdict(dict)
    for child in _get_children(container):
        if child is not None:  # an empty slot of a TObjArray
            name = str(child.member("fName", none_if_missing=True) or child.classname)
            children_by_name[name][id(child)] = child  # a pad lists an object once for each Draw
    for name, children in children_by_name.items():
        for index, child in enumerate(children.values()):
            child_path = name if len(children) == 1 else f"{name}[{index}]"
            yield child_path, child
            for path, descendant in _iterate_descendants(child):
                yield f"{child_path}/{path}", descendant


def _get_children(source: Any) -> Sequence[Any]:
    """Return the elements of a container or of a class derived from one; otherwise nothing."""
    if not isinstance(source, uproot.Model) or source.classname.startswith(LEAF_CLASS_PREFIXES):
        return ()
    if source.classname in COLLECTION_CLASSES:
        return list(source)
    if member_name := COLLECTION_MEMBER_BY_CLASS.get(source.classname):
        return _get_children(source.member(member_name))
    return [child for base in source.bases for child in _get_children(base)]
