"""Serialize a record as a JSON tree and a byte buffer with its arrays.

docs/file-format.md specifies the fields.
"""

import math
import zlib
from collections.abc import Mapping

import numpy as np

from hepunfold.errors import InputError
from hepunfold.memory import check_memory
from hepunfold.typing import Record

# Boolean, signed, unsigned, floating point and complex. Object arrays would require pickle.
NUMERIC_DTYPE_KINDS = "biufc"
ARRAY_ALIGNMENT_BYTES = 8  # loaded arrays are views of the buffer, so float64 must be aligned


def serialize_record(record: Record) -> tuple[Record, bytearray]:
    """Return the header fields that describe `record`, and the bytes of its arrays.

    The fields are ``record`` (with None in place of each array), ``arrays`` (the key path, dtype,
    shape and byte offset of each array) and ``crc32``.
    """
    array_descriptors = []
    distinct_arrays, byte_count = [], 0
    offset_by_id: dict[int, int] = {}  # variations share arrays, which are written once

    def extract_arrays(value: object, key_path: list[str | int]) -> object:
        nonlocal byte_count
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: extract_arrays(item, [*key_path, key]) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [extract_arrays(item, [*key_path, index]) for index, item in enumerate(value)]
        if isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC_DTYPE_KINDS:
            if id(value) not in offset_by_id:
                offset_by_id[id(value)] = byte_count
                distinct_arrays.append(value)
                byte_count += value.nbytes + -value.nbytes % ARRAY_ALIGNMENT_BYTES
            array_descriptors.append(
                {
                    "place": key_path,
                    "dtype": value.dtype.str,
                    "shape": value.shape,
                    "offset": offset_by_id[id(value)],
                }
            )
            return None
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        raise InputError(
            f"{'/'.join(map(str, key_path))} is a {type(value).__name__}, which cannot be "
            "serialized. Use strings, numbers or arrays, in lists and in dicts with string keys."
        )

    tree = extract_arrays(record, [])
    check_memory(byte_count, "Saving", "Save the result alone, without its unfolder or response.")
    buffer = bytearray(byte_count)
    for array in distinct_arrays:
        np.ndarray(array.shape, array.dtype, buffer, offset_by_id[id(array)])[...] = array
    return {"record": tree, "arrays": array_descriptors, "crc32": zlib.crc32(buffer)}, buffer


def deserialize_record(header: Record, buffer: bytearray) -> Record:
    """Insert views of `buffer` into ``header["record"]`` in place, and return that record."""
    if zlib.crc32(buffer) != header["crc32"]:
        raise ValueError("the arrays do not match their checksum")
    for descriptor in header["arrays"]:
        dtype, shape = np.dtype(descriptor["dtype"]), descriptor["shape"]
        if dtype.kind not in NUMERIC_DTYPE_KINDS:
            raise ValueError(f"an array has the non-numeric dtype {dtype}")
        *parent_keys, array_key = descriptor["place"]
        container = header["record"]
        for key in parent_keys:
            container = container[key]
        flat_array = np.frombuffer(buffer, dtype, math.prod(shape), descriptor["offset"])
        container[array_key] = flat_array.reshape(shape)
    return header["record"]
