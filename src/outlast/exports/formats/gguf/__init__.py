"""One file for llama.cpp and Ollama."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from outlast.devices.hardware import DTYPES, Device
from outlast.errors import OutlastError
from outlast.exports.decoding import Decoding, own_decoding
from outlast.exports.formats.base import Format
from outlast.exports.formats.gguf import encoding, modelfile
from outlast.exports.formats.gguf.architectures import Architecture
from outlast.exports.formats.gguf.chat_template import CONTINUING, trained_template
from outlast.exports.formats.gguf.vocabulary import Vocabulary
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.runtimes import ollama
from outlast.exports.tensors import Source
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.configs import load_config
from outlast.models.loading.loader import assembled
from outlast.models.loading.placement import place
from outlast.models.loading.starting_model import empty_model
from outlast.models.rounding import narrowed

FILE, _ROUNDING = "model.gguf", "# Rounding: "


class Gguf(Format):
    loaders = "gguf", "", ""
    libraries = ("gguf",)
    compared_with = "Unquantized"
    scoring_note = (
        "The file's weights ran in transformers' forward pass. llama.cpp rounds activations otherwise, most under "
        "quantized weights, so an answer that is nearly tied may go the other way there."
    )

    def check(self, source: Source, export: Export, name: str) -> list[str]:
        architecture = Architecture(source.layout.model, f"exports.{name}.format")
        vocabulary = Vocabulary(source, f"exports.{name}.format")
        vocabulary.check_added_tokens()
        warnings = [*architecture.warnings, *vocabulary.warnings, *modelfile.check(source, vocabulary)]
        types = encoding.types_of(architecture, export.quantization or "q8_0")
        if Type.F16 in types.values() and export.quantization != "f16":
            warnings.append("layers whose width is no multiple of 32 stay in f16.")
        return [f"Export {name}: {warning}" for warning in warnings]

    def write(self, source: Source, export: Export, calibration: Calibration, folder: Path) -> None:
        architecture, vocabulary = Architecture(source.layout.model), Vocabulary(source)
        types = encoding.types_of(architecture, quantization := export.quantization or "q8_0")
        writer = gguf.GGUFWriter(folder / FILE, architecture.name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.describe(writer)
        vocabulary.describe(writer)
        decoding = source.decoding or own_decoding(source.spec)
        _describe_decoding(writer, decoding, modelfile.penalty_window(source))
        for key, tensor in architecture.constants.items():
            writer.add_tensor_info(key, tensor.shape, tensor.numpy().dtype, tensor.nbytes)
        for key, part in architecture.parts.items():
            shape = gguf.quant_shape_to_byte_shape(part.shape, types[key])
            writer.add_tensor_info(key, shape, np.dtype(np.uint8), math.prod(shape), types[key])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in architecture.constants.values():
                writer.write_tensor_data(tensor.numpy())
            for key, part in architecture.parts.items():
                tensor = source.tensor(part.name)
                # Frozen weights are those that training computed with.
                tensor = (tensor if source.is_trained(part.name) else tensor.to(source.dtype)).float()
                writer.write_tensor_data(encoding.encoded(part, tensor, types[key], calibration))
        finally:
            writer.close()
        rounding = f"{_ROUNDING}{calibration.method}\n" if export.has_4_bits else ""
        settings = modelfile.settings(source, vocabulary, decoding)
        (folder / "Modelfile").write_text(f"FROM ./{FILE}\n{rounding}{settings}", encoding="utf-8")

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        kind = gguf.LlamaFileType(_reader(folder).fields["general.file_type"].contents()).name.removeprefix("MOSTLY_")
        lines = (folder / "Modelfile").read_text(encoding="utf-8").splitlines()[:2]
        rounding = [("Rounding", line.removeprefix(_ROUNDING)) for line in lines if line.startswith(_ROUNDING)]
        return [("Format", f"GGUF, {kind}"), *rounding]

    def usage(self, spec: ModelSpec, folder: Path) -> dict[str, list[str]]:
        return {
            "llama-server": [f"llama-server -m FOLDER/{FILE}"],
            "ollama": [f"ollama create {ollama.MODEL} -f FOLDER/Modelfile"],
        }

    def load(self, spec: ModelSpec, folder: Path, tokenizer: Any, precision: str, device: Device) -> Any:
        """The file's weights, in transformers' own forward pass."""
        tensors, config = {each.name: each for each in _reader(folder).tensors}, load_config(spec, tokenizer)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = "output.weight" not in tensors
        with torch.random.fork_rng(devices=[]):
            empty = empty_model(spec, config, DTYPES[precision])
        placement = place(empty, torch.device(device), may_quantize=False, may_offload=False)
        return assembled(empty, _Weights(empty, tensors, DTYPES[precision]), placement).eval()

    def check_tokenizer(self, spec: ModelSpec, name: str, folder: Path, tokenizer: Any) -> None:
        fields, ids = _reader(folder).fields, tokenizer.get_vocab()
        tokens, template = (fields[f"tokenizer.{key}"].contents() for key in ("ggml.tokens", "chat_template"))
        has_template = template == CONTINUING or template.endswith(trained_template(tokenizer.get_chat_template()))
        has_tokens = all(tokens[n] in (it, it.replace("▁", " ")) for it, n in ids.items() if n < len(tokens))
        if not (has_template and has_tokens):
            raise OutlastError(f"Export {name}: its file does not hold the tokenizer and template of training.")


def stored_weights(empty: Any, folder: Path) -> Mapping[str, Tensor]:
    """The file's weights in fp32, by the names of that model."""
    return _Weights(empty, {each.name: each for each in _reader(folder).tensors}, torch.float32)


def _describe_decoding(writer: gguf.GGUFWriter, decoding: Decoding, window: int) -> None:
    """llama-server takes these in place of its own defaults."""
    # In the order of transformers. llama.cpp's own has the temperature last.
    writer.add_sampling_sequence("penalties;temperature;top_k;top_p;min_p")
    writer.add_sampling_temp(decoding.temperature)
    writer.add_sampling_top_k(decoding.top_k)
    writer.add_sampling_top_p(decoding.top_p)
    writer.add_sampling_min_p(decoding.min_p)
    writer.add_sampling_penalty_repeat(decoding.repetition_penalty)
    if decoding.repetition_penalty != 1:
        writer.add_sampling_penalty_last_n(window)


def _reader(folder: Path) -> gguf.GGUFReader:
    return _opened(folder / FILE, (folder / FILE).stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _opened(file: Path, _version: int) -> gguf.GGUFReader:
    """Reading a large vocabulary takes many seconds."""
    return gguf.GGUFReader(file)


class _Weights(Mapping[str, Tensor]):
    """By the model's names, each unpacked when it is asked for. A tower, which the file lacks, is zeros."""

    def __init__(self, empty: Any, tensors: dict[str, Any], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._parts, self._tensors = Architecture(empty).parts, tensors
        self._shapes = {name: weight.shape for name, weight in empty.named_parameters()}

    def __getitem__(self, name: str) -> Tensor:
        pieces = []
        for key, part in self._parts.items():
            if part.name == name:
                values = gguf.dequantize(self._tensors[key].data, self._tensors[key].tensor_type)
                pieces.append(part.restored(torch.tensor(values)))
        weight = torch.cat(pieces, -2 if len(pieces) > 1 else 0) if pieces else torch.zeros(self._shapes[name])
        return narrowed(name, weight, self._dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
