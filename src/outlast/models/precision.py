"""The precision in which a model computes on a device, where `auto` must also suit the model."""

from collections.abc import Iterable

from outlast.devices.base import Device
from outlast.devices.hardware import choose_precision
from outlast.job.resolved import ModelSpec
from outlast.models.configs import read_stored_config
from outlast.models.hub.origins import PRETRAINED_KEY

# The published weights of these types, and of their variants such as `gemma3_text`, give activations beyond 65,504.
_OVERFLOW_FP16 = ("gemma", "glm4", "plamo2")


def precision_for(models: Iterable[ModelSpec], setting: str, device: Device) -> str:
    """Resolve a precision setting for models that share it. `auto` is fp32 where it would be fp16, if one overflows."""
    precision = choose_precision(setting, device)
    if setting == "auto" and precision == "fp16" and any(map(_overflows_fp16, models)):
        return "fp32"
    return precision


def eval_precision(setting: str, model: ModelSpec, device: Device) -> str:
    """Resolve an eval's precision setting. `auto` is fp32 if the job's `train.precision` asks for fp32."""
    if setting == "auto" and model.precision == "fp32":
        return "fp32"
    return precision_for([model], setting, device)


def _overflows_fp16(model: ModelSpec) -> bool:
    return bool(model.pretrained) and read_stored_config(model, PRETRAINED_KEY).model_type.startswith(_OVERFLOW_FP16)
