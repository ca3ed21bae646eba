"""A model as llama.cpp describes it: its hyperparameters, and the names and layouts of its tensors."""

from dataclasses import dataclass
from typing import NoReturn

import gguf
import torch
from torch import Tensor
from transformers import ROPE_INIT_FUNCTIONS, PreTrainedModel

from outlast.errors import InputError
from outlast.models.parts import tower_weights
from outlast.storage.records import Json

ARCHITECTURE_NAMES = {
    "llama": "llama",
    "mistral": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
}
"""llama.cpp's name for each of transformers' model types that can be exported."""
_ROPE_SCALINGS = {"llama": ("llama3", "linear", "yarn"), "phi3": ("longrope",), "gemma3": ("linear",)}
_DEFAULT_ROPE_SCALINGS = ("linear", "yarn")
_SUPPORTED_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_VALUE_TYPES = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, str: gguf.GGUFValueType.STRING}
_GEMMA3_27B_LAYERS = 62


@dataclass(frozen=True)
class GgufTensor:
    """One tensor of the file, and how it is made from a weight of the transformers model."""

    weight_name: str
    shape: tuple[int, ...]
    interleaved_heads: int = 0
    """The number of attention heads if the rows of each are interleaved, and else 0.

    For Llama, llama.cpp's rotary embedding pairs neighbouring rows of a head, where transformers pairs its two halves.
    """
    gate_up_half: int | None = None
    """0 for the experts' gate and 1 for their up projection, which transformers keeps in one weight."""
    offset: int = 0
    """What is added to every value. Gemma's norms multiply by 1 plus their weight, and llama.cpp's by the weight."""

    def to_gguf_layout(self, tensor: Tensor) -> Tensor:
        """Convert the model's weight to this tensor of the file."""
        if self.interleaved_heads:
            return tensor.unflatten(0, (self.interleaved_heads, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        if self.gate_up_half is not None:
            tensor = tensor.chunk(2, 1)[self.gate_up_half]
        return tensor + self.offset if self.offset else tensor

    def from_gguf_layout(self, tensor: Tensor) -> Tensor:
        """Convert this tensor of the file back to the model's weight, or to its half of that weight."""
        if self.interleaved_heads:
            return tensor.unflatten(0, (self.interleaved_heads, -1, 2)).transpose(1, 2).reshape(tensor.shape)
        return tensor - self.offset if self.offset else tensor


class Architecture:
    """A model's GGUF metadata and tensors. Raises InputError for a model that llama.cpp would compute differently."""

    def __init__(self, model: PreTrainedModel, key: str = "exports") -> None:
        """The model's weights are not read. `key` is the job's setting that errors point to."""
        config = model.config.get_text_config()
        model_type = model.config.model_type
        if config.model_type not in ARCHITECTURE_NAMES or model_type not in (*ARCHITECTURE_NAMES, "gemma3"):
            cause = f"{key}: GGUF is written for {', '.join(ARCHITECTURE_NAMES)}, and this model is a {model_type}."
            raise InputError(f"{cause} Use format: hf, and llama.cpp's own converter.", key)
        self.name = ARCHITECTURE_NAMES[config.model_type]
        self.warnings: list[str] = []
        self.constants: dict[str, Tensor] = {}
        """Tensors of the file that are computed from the config, by their GGUF names."""
        self._config = config
        self._key = key
        self._hidden_size_per_head = config.hidden_size // config.num_attention_heads
        self._head_dim = getattr(config, "head_dim", None) or self._hidden_size_per_head
        self.tensors = self._map_weights(model)
        """Tensors of the file that come from the model's weights, by their GGUF names."""
        self._metadata = self._size_metadata() | self._sliding_window_metadata() | self._expert_metadata()
        self._check_fixed_settings()
        self._add_rope()

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        for key, value in self._metadata.items():
            writer.add_key_value(f"{self.name}.{key}", value, _VALUE_TYPES[type(value)])

    def _refuse(self, setting: str) -> NoReturn:
        cause = f"{self._key}: llama.cpp's {self.name} cannot follow this model's {setting}."
        raise InputError(f"{cause} Use format: hf.", self._key)

    def _map_weights(self, model: PreTrainedModel) -> dict[str, GgufTensor]:
        """Return the file's tensors for the text model's weights. Refuses a weight that llama.cpp has no place for."""
        tower = tower_weights(model)
        if tower:
            self.warnings.append("the file holds the text model, without its tower.")
        gguf_architecture = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name)
        name_map = gguf.get_tensor_name_map(gguf_architecture, self._config.num_hidden_layers)
        tensors = {}
        # The config decides, because a model that was built tied is exported untied if its adapters need that.
        for name, weight in model.named_parameters(remove_duplicate=bool(self._config.tie_word_embeddings)):
            if name in tower:
                continue
            text_name = name.replace(".language_model.", ".")
            if text_name.endswith("experts.gate_up_proj"):
                block = text_name.split(".")[2]
                half_shape = (len(weight), weight.shape[1] // 2, weight.shape[2])
                tensors[f"blk.{block}.ffn_gate_exps.weight"] = GgufTensor(name, half_shape, gate_up_half=0)
                tensors[f"blk.{block}.ffn_up_exps.weight"] = GgufTensor(name, half_shape, gate_up_half=1)
                continue
            is_expert_stack = weight.ndim >= 3  # its name has no `.weight` in transformers
            key = name_map.get_name(f"{text_name}.weight" if is_expert_stack else text_name, (".weight", ".bias"))
            may_have_bias = self.name == "llama" or (self.name == "qwen2" and "o_proj" not in text_name)
            if not key or (key.endswith(".bias") and not may_have_bias):
                self._refuse(text_name)
            offset = 1 if self.name == "gemma3" and key.endswith("norm.weight") else 0
            tensors[key] = GgufTensor(name, tuple(weight.shape), self._interleaved_heads(text_name), offset=offset)
        return tensors

    def _interleaved_heads(self, weight_name: str) -> int:
        """Return the number of heads of a query or key projection whose rows llama.cpp interleaves, and else 0."""
        if self.name not in ("llama", "smollm3"):
            return 0
        heads = {"q_proj": self._config.num_attention_heads, "k_proj": self._config.num_key_value_heads}
        return heads.get(weight_name.split(".")[-2], 0)

    def _size_metadata(self) -> Json:
        config = self._config
        return {
            "block_count": config.num_hidden_layers,
            "vocab_size": config.vocab_size,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": self._head_dim,
            "attention.value_length": self._head_dim,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        }

    def _sliding_window_metadata(self) -> Json:
        """Return Gemma 3's sliding window and soft cap. Other models' windows become their context, with a warning."""
        config = self._config
        window = getattr(config, "sliding_window", None)
        if self.name == "gemma3":
            return {
                "attention.sliding_window": window,
                "attention.sliding_window_pattern": self._full_attention_period(),
                "final_logit_softcapping": float(config.final_logit_softcapping or 0),
            }
        if window and window < config.max_position_embeddings - 1:
            self.warnings.append(f"llama.cpp has no sliding window here, so the file's context is {window:,} tokens.")
            return {"context_length": window}
        return {}

    def _full_attention_period(self) -> int:
        """Return the number, from 1, of Gemma 3's first layer with full attention; past the last layer if none has."""
        layer_types = self._config.layer_types
        if "full_attention" in layer_types:
            return layer_types.index("full_attention") + 1
        return self._config.num_hidden_layers + 1

    def _expert_metadata(self) -> Json:
        if self.name != "qwen3moe":
            return {}
        return {
            "expert_count": self._config.num_experts,
            "expert_used_count": self._config.num_experts_per_tok,
            "expert_feed_forward_length": self._config.moe_intermediate_size,
        }

    def _check_fixed_settings(self) -> None:
        """Refuse the model if its config differs from a value that llama.cpp has built in for this architecture."""
        for setting, required in self._fixed_settings().items():
            actual = getattr(self._config, setting, required)
            if actual not in (required, None):
                self._refuse(f"{setting} of {actual}")

    def _fixed_settings(self) -> Json:
        """Return the settings of transformers' config that a GGUF cannot express, with the values llama.cpp assumes."""
        layer_count = self._config.num_hidden_layers
        layer_numbers = range(1, layer_count + 1)
        if self.name == "gemma3":
            period = self._full_attention_period()
            is_27b = layer_count == _GEMMA3_27B_LAYERS
            return {
                "hidden_activation": "gelu_pytorch_tanh",
                "query_pre_attn_scalar": self._hidden_size_per_head if is_27b else self._head_dim,
                "layer_types": ["sliding_attention" if n % period else "full_attention" for n in layer_numbers],
            }
        fixed: Json = {"hidden_act": "silu"}
        if self.name in ("qwen2", "phi3"):
            fixed["head_dim"] = self._hidden_size_per_head
        if self.name == "smollm3":
            fixed["no_rope_layers"] = [1 if n % 4 else 0 for n in layer_numbers]
        if self.name == "qwen3moe":
            fixed |= {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}
        return fixed

    def _add_rope(self) -> None:
        """Add the metadata and constants of the rotary embedding. Refuses a kind of scaling that llama.cpp lacks."""
        rope = self._config.rope_parameters
        if self.name == "gemma3":
            if rope["sliding_attention"]["rope_type"] != "default":
                self._refuse("rope scaling in sliding layers")
            self._metadata["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
            rope = rope["full_attention"]
        rope_type = rope["rope_type"]
        rotary_dim = int(self._head_dim * rope.get("partial_rotary_factor", 1))
        is_known = rope_type in ("default", *_ROPE_SCALINGS.get(self.name, _DEFAULT_ROPE_SCALINGS))
        has_unsupported_keys = rope_type == "yarn" and bool(rope.keys() - _SUPPORTED_YARN_KEYS)
        is_unsupported_partial = rotary_dim != self._head_dim and self.name != "phi3"
        if not is_known or has_unsupported_keys or is_unsupported_partial:
            self._refuse(f"rope_parameters of type {rope_type}")
        self._metadata["rope.dimension_count"] = rotary_dim
        self._metadata["rope.freq_base"] = float(rope["rope_theta"])
        self._add_rope_scaling(rope, rotary_dim)

    def _add_rope_scaling(self, rope: Json, rotary_dim: int) -> None:
        """Add what llama.cpp needs for the model's kind of rope scaling: metadata, per-frequency factors or both."""
        rope_type = rope["rope_type"]
        if rope_type in ("linear", "yarn"):
            self._metadata["rope.scaling.type"] = rope_type
            self._metadata["rope.scaling.factor"] = float(rope["factor"])
        if rope_type in ("yarn", "longrope"):
            self._metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        if rope_type == "llama3":
            unscaled_frequencies = rope["rope_theta"] ** -(torch.arange(0, rotary_dim, 2) / rotary_dim)
            scaled_frequencies, _ = ROPE_INIT_FUNCTIONS[rope_type](self._config, device="cpu")
            self.constants["rope_freqs.weight"] = unscaled_frequencies / scaled_frequencies
        if rope_type == "longrope":
            _, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](self._config, device="cpu")
            self._metadata["rope.scaling.attn_factor"] = float(attention_factor)
            self.constants["rope_factors_long.weight"] = torch.tensor(rope["long_factor"]).float()
            self.constants["rope_factors_short.weight"] = torch.tensor(rope["short_factor"]).float()
