"""Import this first, and the process has fake GPUs. It cannot be undone, so tests do that in other processes.

REHEARSAL_GPU names their kind, REHEARSAL_GB their memory, and REHEARSAL_PLANT a fault to put into every step.
"""

import atexit
import json
import os
import weakref
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace

from rehearsal import guard

guard.load()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from rehearsal.fake_gpu import FakeGpu, made_up  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensor  # noqa: E402
from torch.testing._internal.distributed import fake_pg  # noqa: E402, F401  (registers the backend)
from transformers.utils import import_utils  # noqa: E402

import outlast.workers.export  # noqa: E402, F401  (libraries probe for CUDA as they are imported)
from outlast.context.stepper import Stepper  # noqa: E402
from outlast.exports.card_example import CardExample  # noqa: E402
from outlast.training.learner import Learner  # noqa: E402

GPU = FakeGpu()
# Generating ends on a token's value, and fake tensors have none.
assert hasattr(CardExample, "answer_with")
CardExample.answer_with = lambda *_: None
CAPABILITIES = {"H100": (9, 0), "T4": (7, 5)}
PLANTS = {
    "cpu tensor": lambda loss: loss + torch.ones(2).sum(0, keepdim=True),
    "item": lambda loss: loss.item(),
    "blocking copy": lambda loss: loss + torch.tensor([1.0], device=loss.device),
    "dtype": lambda loss: loss.view(1, 1) @ loss.view(1, 1).half(),
}


class Stream:
    """It stands for events too."""

    def __init__(self, *_, **__):
        self.device = torch.device("cuda", GPU.index)

    def synchronize(self):
        """Only the thread that writes a checkpoint calls it, and the loop for an event of ten steps before."""

    def record_event(self, *_):
        return self

    def query(self):
        return True

    wait_stream = wait_event = wait = record = record_event


def name():
    return os.environ.get("REHEARSAL_GPU", "H100")


def memory(*_):
    """Free and total. REHEARSAL_FREE_GB is what workers find left of a large GPU."""
    if "RANK" not in os.environ and (free := os.environ.get("REHEARSAL_FREE_GB")):
        return int(float(free) * 1e9), 80 * 10**9
    total = int(float(os.environ.get("REHEARSAL_GB", 80)) * 1e9)
    return total - GPU.allocated, total


def pin(tensor):
    pinned = tensor.clone()
    GPU.pinned.add(pinned.data_ptr())
    weakref.finalize(pinned.untyped_storage(), GPU.pinned.discard, pinned.data_ptr()).atexit = False
    return pinned


def resize(storage, size, real=torch.UntypedStorage.resize_):
    """FSDP frees gathered weights so."""
    real(storage, size)
    if GPU.is_counted(storage):
        GPU.count(storage)
    return storage


def swap_tensors(one, other):
    """torch's own refuses a tensor that the fake mode has a weak reference to."""
    one.__class__, other.__class__, one.__dict__, other.__dict__ = type(other), type(one), other.__dict__, one.__dict__
    for slot in getattr(type(one), "__slots__", ()):
        mine, theirs = getattr(one, slot), getattr(other, slot)
        setattr(one, slot, theirs)
        setattr(other, slot, mine)
    torch._C._swap_tensor_impl(one, other)


def set_device(device):
    GPU.index = device if isinstance(device, int) else torch.device(device).index


def never_waiting(method):
    @wraps(method)
    def call(*arguments, **options):
        with GPU.never_waiting():
            result = method(*arguments, **options)
            if isinstance(result, dict) and (plant := os.environ.get("REHEARSAL_PLANT")):
                PLANTS[plant](result["loss"])
            return result

    return call


def read(tensor):
    """For the threads that store metrics, which the mode does not cover."""
    with nullcontext() if torch._C._len_torch_dispatch_stack() else torch._C._DisableTorchDispatch():
        if torch._C._len_torch_dispatch_stack():
            GPU.wait("it reads a value")
        return made_up(tensor)


def init_process_group(backend, real=dist.init_process_group, **options):
    return real(backend.replace("nccl", "fake"), **options)


@atexit.register
def tell():
    told = {"calls": GPU.calls, "peak": GPU.peak, "fraction": FRACTION[0], "devices": sorted(GPU.devices)}
    print(f"REHEARSAL {json.dumps(told)}", flush=True)


FRACTION = [1.0]
RUNTIME = SimpleNamespace(cudaHostRegister=lambda at, *_: GPU.pinned.add(at), cudaHostUnregister=GPU.pinned.discard)
for attribute, value in {
    **dict.fromkeys(("is_available", "is_initialized"), lambda: True),
    **dict.fromkeys(("_lazy_init", "manual_seed", "manual_seed_all", "set_rng_state", "check_error"), lambda *_: None),
    **dict.fromkeys(("Stream", "Event", "current_stream"), Stream),
    **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: GPU.allocated),
    "max_memory_allocated": lambda *_: GPU.peak,
    "mem_get_info": memory,
    "set_per_process_memory_fraction": lambda share, *_: FRACTION.__setitem__(0, share),
    "get_per_process_memory_fraction": lambda *_: FRACTION[0],
    "device_count": lambda: int(os.environ.get("REHEARSAL_COUNT", 1)),
    "current_device": lambda: GPU.index,
    "set_device": set_device,
    "get_device_name": lambda *_: f"Fake {name()}",
    "get_device_capability": lambda *_: CAPABILITIES[name()],
    "get_device_properties": lambda *_: SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120),
    "is_bf16_supported": lambda including_emulation=True: including_emulation or name() != "T4",
    "is_current_stream_capturing": lambda: False,
    "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
    "synchronize": lambda *_: GPU.wait("it synchronizes"),
    "stream": lambda _: nullcontext(),
    "device": lambda _: nullcontext(),
    "cudart": lambda: RUNTIME,
}.items():
    setattr(torch.cuda, attribute, value)
torch.backends.cuda.is_built = lambda: True
torch.cuda.amp.common.amp_definitely_not_available = lambda: False
torch.Tensor.pin_memory, torch.UntypedStorage.resize_, dist.init_process_group = pin, resize, init_process_group
FakeTensor.item, FakeTensor.tolist = (lambda self: read(self).item()), (lambda self: read(self).tolist())
Learner.step, Stepper.due, Stepper.report = map(never_waiting, (Learner.step, Stepper.due, Stepper.report))
# transformers would skip its looks at values, which on a real GPU are waits.
import_utils.is_fake_tensor = lambda _: False
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)
# Moving a tied weight must leave it one.
torch.__future__.set_swap_module_params_on_conversion(True)
torch.utils.swap_tensors = swap_tensors
GPU.__enter__()
