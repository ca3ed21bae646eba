"""The header of a safetensors file. The library's own writer needs all of a file's tensors at once, and copies them."""

import json
from collections.abc import Iterable, Sequence

SAFETENSORS_DTYPES = {
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "bool": "BOOL",
    "complex64": "C64",
}
"""The format's code for each dtype that can be saved, by the name that torch and NumPy give the dtype."""
_LENGTH_BYTES = 8
_ALIGNMENT = 64


def header(tensors: Iterable[tuple[str, str, Sequence[int], int]]) -> bytes:
    """Return the header for tensors, each given as name, dtype, shape and bytes, whose data follows in that order.

    The format allows no gaps between tensors, so the caller must put wider dtypes first for all to be aligned.
    """
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, dtype, shape, size in tensors:
        end = start + size
        entries[name] = {"dtype": SAFETENSORS_DTYPES[dtype], "shape": list(shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    padding = -(_LENGTH_BYTES + len(text)) % _ALIGNMENT
    text += b" " * padding
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
