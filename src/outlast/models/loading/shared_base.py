"""Loading several sets of adapters over one copy of their base model's weights."""

from copy import deepcopy
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.devices.hardware import Device
from outlast.job.resolved import ModelSpec
from outlast.models.configs import is_quantized, load_config
from outlast.models.hub.origins import origin_of
from outlast.models.loading import adapters, loader
from outlast.models.loading.loader import Weights
from outlast.models.loading.merge import with_adapters_beside


class SharedBases:
    """Loads models as `load_model` and `load_folder` do, but merges no adapter, and keeps each base for the next."""

    def __init__(self) -> None:
        self._bases: dict[str, PreTrainedModel] = {}

    def load_model(
        self, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, weights: Weights, precision: str, device: Device
    ) -> PreTrainedModel:
        base = self._view_of_base(spec, tokenizer, precision, device) if spec.lora else None
        if base is None:
            return loader.load_model(spec, tokenizer, weights, precision, device)
        if weights is None:
            return base
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            adapted = loader.choose_trained_weights(spec, base, tokenizer)
            for name, weight in loader.trained_weights(adapted).items():
                weight.copy_(weights[name])
        return with_adapters_beside(adapted).eval()

    def load_folder(
        self, spec: ModelSpec, folder: Path, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device
    ) -> PreTrainedModel:
        """Load the adapter in a folder."""
        base = None
        if adapters.leaves_base_model_alone(folder):
            base = self._view_of_base(loader.whole_model_of(spec, folder), tokenizer, precision, device)
        if base is None:
            return loader.load_folder(spec, folder, tokenizer, precision, device)
        adapted: PeftModel = adapters.load_adapter(base, folder)
        return with_adapters_beside(adapted).eval()

    def _view_of_base(
        self, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device
    ) -> PreTrainedModel | None:
        """Return a model with layers of its own and the shared base's weights, or None if that base cannot be shared.

        A model that was itself an adapter, or that is stored quantized, is loaded for each run.
        """
        origin = origin_of(spec)
        config = load_config(spec, tokenizer)
        if origin.adapter or is_quantized(config):
            return None
        # Rows for added tokens may be drawn from the seed.
        added = (spec.add_tokens, spec.seed) if spec.add_tokens else None
        key = repr([origin.folder.resolve(), config.to_dict(), spec.quantize, spec.text_only, added, precision])
        if key not in self._bases:
            self._bases[key] = loader.load_model(spec, tokenizer, None, precision, device)
        base = self._bases[key]
        return deepcopy(base, {id(weight): weight for weight in base.parameters()})
