"""The names, parameters and types that the manual shows."""

import inspect
import json
from annotationlib import Format
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

import hepunfold

# The released name of each public object, with its parameters if it is callable.
RELEASED_INTERFACE = json.loads((Path(__file__).parent / "data" / "interface.json").read_text())


def resolve_public_name(name):
    if name.startswith("outputs."):
        import_module(f"hepunfold.{name.rpartition('.')[0]}")
    return reduce(getattr, name.split("."), hepunfold)


def get_signature(name):
    return inspect.signature(resolve_public_name(name), annotation_format=Format.STRING)


@pytest.mark.parametrize("name", RELEASED_INTERFACE)
def test_released_name_accepts_released_parameters(name):
    resolve_public_name(name)
    if (released := RELEASED_INTERFACE[name]) is None:
        return
    parameters = get_signature(name).parameters
    assert list(parameters)[: len(released["positional"])] == released["positional"]
    assert set(released["keyword"]) <= set(parameters)


@pytest.mark.parametrize("name", [name for name, item in RELEASED_INTERFACE.items() if item])
def test_public_signature_has_no_any(name):
    signature = get_signature(name)
    annotations = {key: parameter.annotation for key, parameter in signature.parameters.items()}
    annotations["return"] = signature.return_annotation
    assert [key for key, annotation in annotations.items() if annotation == "Any"] == []
