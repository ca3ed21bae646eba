"""What an export can be written as."""

from outlast.exports.formats import adapter, compressed, gguf, hf
from outlast.exports.formats.base import Format

FORMATS: dict[str, Format] = {
    "hf": hf.Transformers(),
    "adapter": adapter.Adapter(),
    "int8": compressed.INT8,
    "int4": compressed.INT4,
    "fp8": compressed.FP8,
    "w4a8": compressed.W4A8,
    "gguf": gguf.Gguf(),
}
