"""Checking, writing, describing and loading a GGUF export."""

import math
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.devices.base import Device
from outlast.devices.hardware import DTYPES
from outlast.errors import OutlastError
from outlast.exports.decoding import Decoding, base_model_decoding
from outlast.exports.formats.base import Format
from outlast.exports.formats.gguf import encoding, modelfile
from outlast.exports.formats.gguf.architectures import Architecture
from outlast.exports.formats.gguf.chat_template import TEXT_CONTINUATION_TEMPLATE, template_body
from outlast.exports.formats.gguf.modelfile import MODELFILE
from outlast.exports.formats.gguf.reading import GGUF_FILE, open_gguf, stored_weights
from outlast.exports.formats.gguf.vocabulary import Vocabulary
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.runtimes import ollama
from outlast.exports.source import ExportSource
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.configs import load_config
from outlast.models.loading.loader import fill_empty_model
from outlast.models.loading.placement import choose_placement
from outlast.models.loading.starting_model import empty_model

DEFAULT_QUANTIZATION = "q8_0"
# A comment on the Modelfile's second line tells the card, which another process writes, how the weights were rounded.
_ROUNDING_COMMENT = "# Rounding: "


class GgufFormat(Format):
    """A single `model.gguf` with the weights, tokenizer, chat template and decoding, and a Modelfile for Ollama."""

    library = "gguf"
    read_back_with = ("gguf",)
    reference_heading = "Unquantized"
    scoring_note = (
        "The file's weights ran in transformers' forward pass. llama.cpp rounds activations otherwise, most under "
        "quantized weights, so an answer that is nearly tied may go the other way there."
    )

    def check(self, source: ExportSource, export: Export, name: str) -> list[str]:
        architecture = Architecture(source.skeleton.model, f"exports.{name}.format")
        vocabulary = Vocabulary(source, f"exports.{name}.format")
        vocabulary.check_added_tokens()
        warnings = [*architecture.warnings, *vocabulary.warnings, *modelfile.template_warnings(source, vocabulary)]
        types = encoding.tensor_types(architecture, export.quantization or DEFAULT_QUANTIZATION)
        if GGMLQuantizationType.F16 in types.values() and export.quantization != "f16":
            warnings.append("layers whose width is no multiple of 32 stay in f16.")
        return [f"Export {name}: {warning}" for warning in warnings]

    def write(self, source: ExportSource, export: Export, calibration: Calibration, folder: Path) -> None:
        architecture = Architecture(source.skeleton.model)
        vocabulary = Vocabulary(source)
        quantization = export.quantization or DEFAULT_QUANTIZATION
        decoding = source.decoding or base_model_decoding(source.spec)

        writer = gguf.GGUFWriter(folder / GGUF_FILE, architecture.name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.add_metadata(writer)
        vocabulary.add_metadata(writer)
        _add_decoding_metadata(writer, decoding, modelfile.penalty_window(source))
        try:
            _write_file(writer, source, architecture, quantization, calibration)
        finally:
            writer.close()

        lines = [f"FROM ./{GGUF_FILE}"]
        if export.has_4_bits:
            lines.append(f"{_ROUNDING_COMMENT}{calibration.method}")
        lines += modelfile.instructions(source, vocabulary, decoding)
        (folder / MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        file_type = gguf.LlamaFileType(open_gguf(folder).fields["general.file_type"].contents())
        rows = [("Format", f"GGUF, {file_type.name.removeprefix('MOSTLY_')}")]
        for line in (folder / MODELFILE).read_text(encoding="utf-8").splitlines()[:2]:
            if line.startswith(_ROUNDING_COMMENT):
                rows.append(("Rounding", line.removeprefix(_ROUNDING_COMMENT)))
        return rows

    def usage(self, spec: ModelSpec, folder: Path) -> dict[str, list[str]]:
        return {
            "llama-server": [f"llama-server -m FOLDER/{GGUF_FILE}"],
            "ollama": [f"ollama create {ollama.MODEL_NAME} -f FOLDER/{MODELFILE}"],
        }

    def load(
        self, spec: ModelSpec, folder: Path, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device
    ) -> PreTrainedModel:
        """Build the job's transformers model, and fill it with the file's dequantized weights."""
        config = load_config(spec, tokenizer)
        is_tied = all(tensor.name != "output.weight" for tensor in open_gguf(folder).tensors)
        config.tie_word_embeddings = is_tied
        config.get_text_config().tie_word_embeddings = is_tied
        with torch.random.fork_rng(devices=[]):
            model = empty_model(spec, config, DTYPES[precision])
        placement = choose_placement(model, torch.device(device), may_quantize=False, may_offload=False)
        return fill_empty_model(model, stored_weights(model, folder, DTYPES[precision]), placement).eval()

    def check_tokenizer(self, spec: ModelSpec, name: str, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        """Raise OutlastError unless the file has the tokens of training at their ids, and its chat template."""
        fields = open_gguf(folder).fields
        stored_tokens = fields["tokenizer.ggml.tokens"].contents()
        stored_template = fields["tokenizer.chat_template"].contents()
        trained_template = template_body(tokenizer.get_chat_template())
        has_template = stored_template == TEXT_CONTINUATION_TEMPLATE or stored_template.endswith(trained_template)
        has_tokens = all(
            stored_tokens[token_id] in (token, token.replace("▁", " "))
            for token, token_id in tokenizer.get_vocab().items()
            if token_id < len(stored_tokens)
        )
        if not (has_template and has_tokens):
            raise OutlastError(f"Export {name}: its file does not hold the tokenizer and template of training.")


def _add_decoding_metadata(writer: gguf.GGUFWriter, decoding: Decoding, penalty_window: int) -> None:
    """Record the decoding settings in the file, where llama-server takes them in place of its own defaults."""
    # This is transformers' order. llama.cpp's own applies the temperature last.
    writer.add_sampling_sequence("penalties;temperature;top_k;top_p;min_p")
    writer.add_sampling_temp(decoding.temperature)
    writer.add_sampling_top_k(decoding.top_k)
    writer.add_sampling_top_p(decoding.top_p)
    writer.add_sampling_min_p(decoding.min_p)
    writer.add_sampling_penalty_repeat(decoding.repetition_penalty)
    if decoding.repetition_penalty != 1:
        writer.add_sampling_penalty_last_n(penalty_window)


def _write_file(
    writer: gguf.GGUFWriter,
    source: ExportSource,
    architecture: Architecture,
    quantization: str,
    calibration: Calibration,
) -> None:
    """Write the file: first the writer's metadata and an index of all tensors, then the tensors one at a time."""
    types = encoding.tensor_types(architecture, quantization)
    for key, constant in architecture.constants.items():
        writer.add_tensor_info(key, constant.shape, constant.numpy().dtype, constant.nbytes)
    for key, entry in architecture.tensors.items():
        byte_shape = gguf.quant_shape_to_byte_shape(entry.shape, types[key])
        writer.add_tensor_info(key, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), types[key])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for constant in architecture.constants.values():
        writer.write_tensor_data(constant.numpy())
    for key, entry in architecture.tensors.items():
        weight = source.tensor(entry.weight_name)
        if not source.is_trained(entry.weight_name):
            weight = weight.to(source.dtype)  # a frozen weight is exported as training computed with it
        weight = weight.float()
        writer.write_tensor_data(encoding.encode_tensor(entry, weight, types[key], calibration))
