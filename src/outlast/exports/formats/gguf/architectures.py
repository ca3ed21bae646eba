"""A model as llama.cpp describes it: its settings, and its tensors' names and layouts."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import gguf
import torch
from torch import Tensor
from transformers import ROPE_INIT_FUNCTIONS

from outlast.errors import InputError
from outlast.models.parts import tower_weights

NAMES = {"llama": "llama", "mistral": "llama", "smollm3": "smollm3", "qwen2": "qwen2", "qwen3": "qwen3"}
NAMES |= {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "phi3": "phi3"}
_ROPES = {"llama": ("llama3", "linear", "yarn"), "phi3": ("longrope",), "gemma3": ("linear",)}
_TYPES = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, str: gguf.GGUFValueType.STRING}
_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


@dataclass(frozen=True)
class Part:
    """One of the file's tensors."""

    name: str
    """Of the model's weight that it comes from."""
    shape: tuple[int, ...]
    heads: int = 0
    """If its rows are reordered: llama.cpp rotates neighbours in a head of Llama, and transformers its two halves."""
    half: int | None = None
    """Of the experts' gate and up, which transformers joins."""
    offset: int = 0
    """Gemma's norms add 1 to their weights."""

    def stored(self, tensor: Tensor) -> Tensor:
        if self.heads:
            return tensor.unflatten(0, (self.heads, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        tensor = tensor if self.half is None else tensor.chunk(2, 1)[self.half]
        return tensor + self.offset if self.offset else tensor

    def restored(self, tensor: Tensor) -> Tensor:
        if self.heads:
            return tensor.unflatten(0, (self.heads, -1, 2)).transpose(1, 2).reshape(tensor.shape)
        return tensor - self.offset if self.offset else tensor


class Architecture:
    """Raises InputError for a model that llama.cpp would compute otherwise than transformers."""

    def __init__(self, model: Any, key: str = "exports") -> None:
        self._config, self._key = (config := model.config.get_text_config()), key
        if config.model_type not in NAMES or model.config.model_type not in (*NAMES, "gemma3"):
            cause = f"{key}: GGUF is written for {', '.join(NAMES)}, and this model is a {model.config.model_type}."
            raise InputError(f"{cause} Use format: hf, and llama.cpp's own converter.", key)
        self.name, self.warnings = NAMES[config.model_type], list[str]()
        self._head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._settings: dict[str, Any] = {}
        self.constants: dict[str, Tensor] = {}
        self.parts = self._parts(model)
        self._note_blocks()
        self._note_rope()

    def describe(self, writer: gguf.GGUFWriter) -> None:
        for key, value in self._settings.items():
            writer.add_key_value(f"{self.name}.{key}", value, _TYPES[type(value)])

    def _refuse(self, setting: str) -> NoReturn:
        cause = f"{self._key}: llama.cpp's {self.name} cannot follow this model's {setting}."
        raise InputError(f"{cause} Use format: hf.", self._key)

    def _parts(self, model: Any) -> dict[str, Part]:
        config, tower = self._config, tower_weights(model)
        if tower:
            self.warnings.append("the file holds the text model, without its tower.")
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name)
        names, parts = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
        # A model that was tied when it was built has been untied if its adapters needed that.
        for name, weight in model.named_parameters(remove_duplicate=bool(config.tie_word_embeddings)):
            part, own = Part(name, tuple(weight.shape)), name.replace(".language_model.", ".")
            if name in tower:
                continue
            if own.endswith("experts.gate_up_proj"):
                shape = len(weight), weight.shape[1] // 2, weight.shape[2]
                for half, role in enumerate(("gate", "up")):
                    parts[f"blk.{own.split('.')[2]}.ffn_{role}_exps.weight"] = replace(part, shape=shape, half=half)
                continue
            key = names.get_name(own if weight.ndim < 3 else f"{own}.weight", (".weight", ".bias"))
            has_biases = self.name == "llama" or (self.name == "qwen2" and "o_proj" not in own)
            if not key or (key.endswith(".bias") and not has_biases):
                self._refuse(own)
            turned = heads.get(own.split(".")[-2], 0) if self.name in ("llama", "smollm3") else 0
            parts[key] = replace(part, heads=turned, offset=int(self.name == "gemma3" and key.endswith("norm.weight")))
        return parts

    def _note_blocks(self) -> None:
        config, head, layers = self._config, self._head, self._config.num_hidden_layers
        self._settings |= {
            "block_count": layers,
            "vocab_size": config.vocab_size,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": head,
            "attention.value_length": head,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        }
        width, window = config.hidden_size // config.num_attention_heads, getattr(config, "sliding_window", None)
        needed: dict[str, Any] = {"hidden_act": "silu"}
        needed |= {"head_dim": width} if self.name in ("qwen2", "phi3") else {}
        if self.name == "gemma3":
            kinds = config.layer_types
            period = kinds.index("full_attention") + 1 if "full_attention" in kinds else layers + 1
            needed = {
                "hidden_activation": "gelu_pytorch_tanh",
                "query_pre_attn_scalar": width if layers == 62 else head,
            }
            needed["layer_types"] = [f"{'sliding' if (n + 1) % period else 'full'}_attention" for n in range(layers)]
            self._settings |= {"attention.sliding_window": window, "attention.sliding_window_pattern": period}
            self._settings |= {"final_logit_softcapping": float(config.final_logit_softcapping or 0)}
        elif window and window < config.max_position_embeddings - 1:
            self._settings["context_length"] = window
            self.warnings.append(f"llama.cpp has no sliding window here, so the file's context is {window:,} tokens.")
        if self.name == "smollm3":
            needed["no_rope_layers"] = [int((n + 1) % 4 != 0) for n in range(layers)]
        if self.name == "qwen3moe":
            needed |= {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}
            self._settings |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
            self._settings["expert_feed_forward_length"] = config.moe_intermediate_size
        for key, value in needed.items():
            if (own := getattr(config, key, value)) not in (value, None):
                self._refuse(f"{key} of {own}")

    def _note_rope(self) -> None:
        config, rope = self._config, self._config.rope_parameters
        if self.name == "gemma3":
            if rope["sliding_attention"]["rope_type"] != "default":
                self._refuse("rope scaling in sliding layers")
            self._settings["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
            rope = rope["full_attention"]
        kind, size = rope["rope_type"], int(self._head * rope.get("partial_rotary_factor", 1))
        is_known = kind in ("default", *_ROPES.get(self.name, ("linear", "yarn")))
        if not is_known or (kind == "yarn" and rope.keys() - _YARN) or (size != self._head and self.name != "phi3"):
            self._refuse(f"rope_parameters of type {kind}")
        self._settings |= {"rope.dimension_count": size, "rope.freq_base": float(rope["rope_theta"])}
        if kind in ("linear", "yarn"):
            self._settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        if kind in ("yarn", "longrope"):
            self._settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        if kind == "llama3":
            plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
            self.constants["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS[kind](config, device="cpu")[0]
        if kind == "longrope":
            self._settings["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config, device="cpu")[1])
            self.constants |= {
                f"rope_factors_{it}.weight": torch.tensor(rope[f"{it}_factor"]).float() for it in ("long", "short")
            }
