"""The table of backends, which are the ways to run a model, and the function that chooses one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from transformers import PretrainedConfig, PreTrainedModel

from outlast.devices.gpus import is_gpu_available
from outlast.devices.hardware import CPU, DTYPES, choose_precision
from outlast.job.resolved import ModelSpec
from outlast.kernels.cpu.decoder import FusedDecoder
from outlast.kernels.cpu.losses import chunk_size
from outlast.kernels.cpu.matmul_timing import fastest_matmuls
from outlast.kernels.cpu.native import why_not_compiled
from outlast.kernels.decoding import Decoder
from outlast.kernels.fused import FusedRunner
from outlast.kernels.packed import PackedRunner
from outlast.kernels.paged import PagedDecoder
from outlast.kernels.plain import PlainRunner
from outlast.kernels.runner import Runner
from outlast.models.configs import is_quantized
from outlast.models.families import family_of, runs_own_code, why_not_strictly_causal

# What torch's cross-entropy holds for each logit at its peak, fitted to measurements.
_TORCH_BYTES_PER_LOGIT = 14

DecoderClass = Callable[[PreTrainedModel, torch.dtype], Decoder]


@dataclass(frozen=True)
class Workload:
    """A model and how it is to run: all that the choice of a backend depends on."""

    config: PretrainedConfig
    dtype: torch.dtype
    is_on_cpu: bool
    is_sharded: bool = False
    generates: bool = False
    """Whether the model is to generate text, and not to score given samples."""
    asks_for_plain: bool = False
    """Whether the job's `train.kernels` asks for the model's own forward pass."""


@dataclass(frozen=True)
class Backend:
    """One way to run a model, with all that the rest of the program needs to know about it."""

    name: str
    """The value that a run records as `kernels`."""
    description: str
    runner: type[Runner]
    why_not: Callable[[Workload], str | None]
    """Returns why the backend cannot run a workload that all slower backends can, or None if it can."""
    logits_bytes: Callable[[int, int, int, bool], int]
    """Estimates the memory that the loss takes, from the tokens, vocabulary size, matmuls' itemsize and `on_gpu`."""
    pads: bool = False
    """Whether a micro-batch's samples are padded to the longest, so that the padding costs time and memory."""
    shares_prefixes: bool = False
    """Whether the tokens that samples begin with in common are computed only once."""
    saves_few_activations: bool = False
    """Whether norms and activation functions are recomputed in the backward pass. Quantized layers and DoRA undo it."""
    copies_adapted_experts: bool = False
    """Whether each pass makes a copy of every adapted stack of experts, with its adapters added."""
    choose_matmuls: Callable[[torch.dtype, int], str] = lambda dtype, width: ""
    """Returns the libraries for a model's matmuls, from its dtype and width. It may time them, so a run records it."""
    decoder: DecoderClass | None = None
    """The backend's own forward pass over a KV cache. With none, transformers generates in padded batches."""


def _why_not_packed(workload: Workload) -> str | None:
    config = workload.config
    if workload.asks_for_plain:
        return "train.kernels is plain"
    if not runs_own_code(config) and not family_of(config).packs:
        return f"{config.model_type} has no gradient test"
    if workload.generates:
        if family_of(config).recurrent_layer:
            return "a recurrent layer's state has no slot for each token"
        if _has_changing_rope(config):
            return "the model takes its rotary frequencies from the longest sequence of a pass"
    return why_not_strictly_causal(config)


def _has_changing_rope(config: PretrainedConfig) -> bool:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    # Some families have one set of parameters for each type of layer.
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    return any(kind.get("rope_type") in ("longrope", "dynamic") for kind in kinds)


def _why_not_fused(workload: Workload) -> str | None:
    config = workload.config
    family = family_of(config)
    if workload.is_sharded:
        return "sharding needs the model's own layers"
    if not workload.is_on_cpu:
        return "the fused kernels are for CPUs"
    if not family.fuses:
        return f"{config.model_type} has a gradient test, but no fused kernels"
    if workload.dtype == torch.float16:
        return "the fused kernels have no fp16"
    if config.hidden_act != "silu":
        return f"the fused kernels have no {config.hidden_act}"
    for setting in ("attention_dropout", "resid_pdrop"):
        if getattr(config, setting, 0):
            return f"the fused kernels have no {setting}"
    return why_not_compiled(workload.dtype)


def _all_logits_bytes(tokens: int, vocab_size: int, itemsize: int, on_gpu: bool) -> int:
    return _TORCH_BYTES_PER_LOGIT * tokens * vocab_size


def _chunked_logits_bytes(tokens: int, vocab_size: int, itemsize: int, on_gpu: bool) -> int:
    return _TORCH_BYTES_PER_LOGIT * chunk_size(tokens, vocab_size, on_gpu) * vocab_size


def _fused_logits_bytes(tokens: int, vocab_size: int, itemsize: int, on_gpu: bool) -> int:
    return itemsize * chunk_size(tokens, vocab_size, on_gpu, itemsize) * vocab_size


PLAIN = Backend(
    name="plain",
    description="its own forward pass",
    runner=PlainRunner,
    why_not=lambda workload: None,
    logits_bytes=_all_logits_bytes,
    pads=True,
    copies_adapted_experts=True,
)
PACKED = Backend(
    name="packed",
    description="attention over packed samples",
    runner=PackedRunner,
    why_not=_why_not_packed,
    logits_bytes=_chunked_logits_bytes,
    decoder=PagedDecoder,
)
FUSED = Backend(
    name="fused",
    description="fused CPU kernels",
    runner=FusedRunner,
    why_not=_why_not_fused,
    logits_bytes=_fused_logits_bytes,
    shares_prefixes=True,
    saves_few_activations=True,
    choose_matmuls=fastest_matmuls,
    decoder=FusedDecoder,
)
BACKENDS = {backend.name: backend for backend in (PLAIN, PACKED, FUSED)}
"""From the slowest to the fastest. Each can run only part of what the one before it can."""


@dataclass(frozen=True)
class BackendChoice:
    """The backend that was chosen for a workload, and why."""

    workload: Workload
    backend: Backend
    reason: str
    """For people: why no faster backend was chosen, or that this is the fastest."""
    warnings: list[str] = field(default_factory=list)
    """A warning for each faster backend that failed its trial."""

    def narrowed(self, on_gpu: bool, is_sharded: bool) -> "BackendChoice":
        """Choose again for the same model once it is known to be on a GPU or sharded. The result is never faster."""
        workload = replace(
            self.workload,
            is_on_cpu=self.workload.is_on_cpu and not on_gpu,
            is_sharded=self.workload.is_sharded or is_sharded,
        )
        choice = choose_backend(workload, fastest=self.backend.name)
        return self if choice.backend is self.backend else choice


def choose_backend(
    workload: Workload, fastest: str = FUSED.name, trial: Callable[[Backend], str | None] | None = None
) -> BackendChoice:
    """Return the fastest backend that can run `workload`, considering none faster than the one named `fastest`.

    `trial`, if given, runs the model on a backend and returns why that failed, or None. A backend that fails its trial
    gives way to the next slower one.
    """
    capable: list[Backend] = []
    refusal = None
    for backend in BACKENDS.values():
        refusal = backend.why_not(workload)
        if refusal:
            break
        capable.append(backend)
        if backend.name == fastest:
            break
    best = capable[-1]

    if trial and len(capable) > 1:
        warnings: list[str] = []
        for backend in reversed(capable):
            failure = trial(backend)
            if not failure:
                return BackendChoice(workload, backend, f"the {backend.name} backend passed its trial", warnings)
            warnings.append(f"Going on without the {backend.name} backend, which failed its trial: {failure}.")
        # The model's own forward pass failed too, so the fault lies with the trial or the model, not with a backend.
    return BackendChoice(workload, best, refusal or f"{workload.config.model_type} has {best.description}")


def backend_for_job(config: PretrainedConfig, spec: ModelSpec) -> BackendChoice:
    """Choose the backend for a job's model on this machine, from its config alone."""
    workload = Workload(
        config,
        dtype=DTYPES[choose_precision(spec.precision, CPU)],
        is_on_cpu=not is_gpu_available(),
        is_sharded=spec.is_sharded,
        asks_for_plain=spec.kernels == PLAIN.name,
    )
    return choose_backend(workload)


def backend_for_scoring(model: PreTrainedModel, spec: ModelSpec) -> str:
    """Return the name of the backend for a model that was loaded to be scored, or to score another's samples."""
    # The tuned backends read weights directly. They would leave out a quantized format's rounding of activations, and
    # the hooks that carry tensors between devices.
    if is_quantized(model.config) or _is_on_several_devices(model):
        return PLAIN.name
    return backend_for_job(model.config, spec).backend.name


def decoder_for(model: PreTrainedModel, dtype: torch.dtype, kernels: str) -> Decoder | None:
    """Return a decoder of the class that `decoder_class_for` chooses, or None if there is none."""
    decoder_class = decoder_class_for(model, dtype, kernels)
    return decoder_class(model, dtype) if decoder_class else None


def decoder_class_for(model: PreTrainedModel, dtype: torch.dtype, kernels: str) -> DecoderClass | None:
    """Return which of our decoders suits a model that peft does not wrap, or None if transformers must generate.

    `kernels` is the job's `train.kernels`, or the name of the backend that the model is trained or scored on.
    """
    rounds_activations = is_quantized(model.config) and not getattr(model, "is_loaded_in_4bit", False)
    if kernels == PLAIN.name or rounds_activations or _is_on_several_devices(model):
        return None
    is_on_cpu = all(weight.is_cpu for weight in model.parameters())
    return choose_backend(Workload(model.config, dtype, is_on_cpu, generates=True)).backend.decoder


def _is_on_several_devices(model: PreTrainedModel) -> bool:
    """Return whether the model is spread over GPUs, or has weights that are offloaded."""
    devices = {weight.device for weight in model.parameters()}
    return len(devices) > 1 or torch.device("meta") in devices
