"""The structure of the model that is exported, worked out without loading any weights."""

from functools import cached_property

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.job.resolved import ModelSpec
from outlast.models.configs import load_config, read_stored_config
from outlast.models.hub.origins import PRETRAINED_KEY
from outlast.models.loading import nf4
from outlast.models.loading.adapters import name_without_adapters, trained_token_layers
from outlast.models.loading.loader import build_model
from outlast.models.loading.merge import adapted_weight_name
from outlast.models.loading.starting_model import empty_model
from outlast.models.loading.stored_weights import WeightMapping
from outlast.models.parts import tower_weights


class ModelSkeleton:
    """A model without its weights: which tensors it has, which of them are tied, and which have adapters."""

    def __init__(self, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> None:
        with torch.random.fork_rng(devices=[]):
            self.model: PreTrainedModel = empty_model(spec, load_config(spec, tokenizer), torch.float32)
            self.peft_model: PeftModel = build_model(spec, tokenizer, "fp32", "meta") if spec.lora else None
            """The same model with its adapters, or None if the job has none."""
        self.tower = tower_weights(self.model)
        """The names of the weights outside the text model, such as those of a vision tower."""
        stored_config = read_stored_config(spec, PRETRAINED_KEY) if spec.quantize else None
        self.nf4_layers = set(nf4.nf4_layers(self.model, spec, stored_config))
        self.adapter_paths: dict[str, str] = {}
        """For each weight that has a LoRA adapter, the path of the adapted layer in `peft_model`."""
        self.trained_token_paths: dict[str, str] = {}
        """For each weight in which the rows of added tokens are trained, the path of peft's module for those rows."""
        if self.peft_model:
            self.adapter_paths = _adapter_paths(self.peft_model)
            self.trained_token_paths = trained_token_layers(self.peft_model)

        state = self.model.state_dict(keep_vars=True)
        self.tied_names = _tied_names(state)
        """For each tensor's name, all the names of that tensor, itself included."""
        self.untied = self._untie_adapted_weights()
        """The names of tensors that were tied in training and are exported apart."""
        self.tensors = {
            name: tensor for name, tensor in state.items() if name == self.tied_names[name][0] or name in self.untied
        }
        """The tensors to export, without their values. A tied tensor appears once, under its first name."""

    @cached_property
    def default_naming(self) -> WeightMapping:
        """The keys under which transformers' `save_pretrained` would store the tensors."""
        return WeightMapping.as_saved(self.model, self.tensors)

    def _untie_adapted_weights(self) -> set[str]:
        """Turn off weight tying in the config if a tied weight has an adapter, and return the names that come apart.

        Merging the output layer's adapter into a shared matrix would change the embeddings too, and the reverse.
        """
        untied = set()
        for name in self.adapter_paths:
            if len(self.tied_names[name]) > 1:
                untied.update(self.tied_names[name])
        if untied:
            self.model.config.tie_word_embeddings = False
            self.model.config.get_text_config().tie_word_embeddings = False
        return untied


def _adapter_paths(peft_model: PeftModel) -> dict[str, str]:
    """Map the name of each adapted weight, as the plain model has it, to the path of its LoRA layer."""
    return {
        f"{name_without_adapters(path)}.{adapted_weight_name(layer)}": path
        for path, layer in peft_model.named_modules()
        if isinstance(layer, LoraLayer)
    }


def _tied_names(state: dict[str, Tensor]) -> dict[str, list[str]]:
    """Map each name of a state dict to the list of all the names that refer to the same tensor object."""
    names_by_tensor: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names_by_tensor.setdefault(id(tensor), []).append(name)
    return {name: names_by_tensor[id(tensor)] for name, tensor in state.items()}
