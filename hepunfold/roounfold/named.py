"""The interface of ROOT's TNamed, which the response and the algorithms share."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hepunfold.inputs.root_objects import is_uproot_model

NAME_KEYWORDS = "name", "title"


def get_name_and_title(source: Any) -> tuple[str, str]:
    """Return the name and the title of a TNamed from uproot or PyROOT."""
    if is_uproot_model(source):
        return source.member("fName"), source.member("fTitle")
    return source.GetName(), source.GetTitle()


class TNamedMixin:
    """A name and a title."""

    name = ""
    title = ""

    def _initialize_names(self, strings: Sequence[str], keywords: Mapping[str, Any]) -> None:
        """Set the name and the title from a constructor's string arguments or its keywords."""
        names = dict(zip(NAME_KEYWORDS, strings, strict=False)) | dict(keywords)
        self.SetNameTitle(names.get("name") or self.name, names.get("title") or self.title)

    def GetName(self) -> str:
        """Return the name."""
        return self.name

    def GetTitle(self) -> str:
        """Return the title."""
        return self.title

    def SetName(self, name: str) -> None:
        """Set the name."""
        self.name = str(name)

    def SetTitle(self, title: str) -> None:
        """Set the title."""
        self.title = str(title)

    def SetNameTitle(self, name: str, title: str) -> None:
        """Set the name and the title."""
        self.name, self.title = str(name), str(title)

    def ClassName(self) -> str:
        """Return the name of the class."""
        return type(self).__name__

    def Print(self, option: str = "") -> None:
        """Print the class, the name and the title."""
        sys.stdout.write(f"{self.ClassName()} {self.name} {self.title}\n")

    def ClearCache(self) -> None:
        """Do nothing, because every change of an input invalidates the cached results."""

    ForceRecalculation = ClearCache
