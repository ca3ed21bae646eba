"""Imported after the stage: the fake GPU notes the modes that a model runs under, and refuses what CUDA would.

REHEARSAL_UNREPEATABLE names where a model gets an operation that has no deterministic kernel: a rank's number, or
`worker`. With REHEARSAL_CROWDED, a rank that scores between steps finds no memory free on its GPU.
"""

import atexit
import json
import os

from rehearsal.stage import GPU

# isort: split
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from outlast.workers import rank_scoring

aten = torch.ops.aten
# The operations that torch refuses on CUDA, as far as a language model might use them.
REFUSED = {
    aten.histc: lambda values, *_: values.is_floating_point(),
    aten.bincount: lambda _, weights=None, *__: weights is not None,
    aten.put_: lambda *_: True,
}
MODES = set()


def is_strict():
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def check(kind, arguments, tensors, usual=GPU._check):
    if is_strict() and kind in REFUSED and REFUSED[kind](*arguments):
        raise RuntimeError(
            f"{kind.__name__} does not have a deterministic implementation, but you set "
            "'torch.use_deterministic_algorithms(True)'."
        )
    usual(kind, arguments, tensors)


def before_layer(layer, inputs):
    if not type(layer).__name__.endswith("Attention") or not next(layer.parameters()).is_cuda:
        return
    determinism = "strict" if is_strict() else "relaxed" if torch.are_deterministic_algorithms_enabled() else "off"
    MODES.add(determinism + (" with cuDNN" if torch.backends.cuda.cudnn_sdp_enabled() else ""))
    is_in_trial = os.environ.get("RANK") and not layer.training
    if os.environ.get("REHEARSAL_UNREPEATABLE") == os.environ.get("RANK", "worker") and not is_in_trial:
        torch.histc(next(layer.parameters()).detach().float(), 4, 0, 1)


def run_eval_in_rank(assignment, usual=rank_scoring.run_eval):
    print(f"HELD {GPU.allocated} bytes as an eval begins", flush=True)
    return usual(assignment)


def available_memory(device, usual=rank_scoring.available_memory):
    return 0 if "REHEARSAL_CROWDED" in os.environ and device.type == "cuda" else usual(device)


@atexit.register
def tell():
    print(f"MODES {json.dumps(sorted(MODES))}", flush=True)


GPU._check = check
rank_scoring.run_eval = run_eval_in_rank
rank_scoring.available_memory = available_memory
register_module_forward_pre_hook(before_layer)
