"""The formats that an export can be written in. `FORMATS` has a row for each, and `base.py` defines `Format`."""

from outlast.exports.formats import compressed
from outlast.exports.formats.adapter import AdapterFormat
from outlast.exports.formats.base import Format
from outlast.exports.formats.gguf.format import GgufFormat
from outlast.exports.formats.hf import TransformersFormat

FORMATS: dict[str, Format] = {
    "hf": TransformersFormat(),
    "adapter": AdapterFormat(),
    "int8": compressed.INT8,
    "int4": compressed.INT4,
    "fp8": compressed.FP8,
    "w4a8": compressed.W4A8,
    "gguf": GgufFormat(),
}
