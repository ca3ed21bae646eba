"""Import this first, and the process has fake GPUs. It cannot be undone, so tests do that in other processes.

REHEARSAL_GPU names their kind, REHEARSAL_GB their memory, and REHEARSAL_PLANT a fault to put into every step
or into sampling.
"""

import atexit
import json
import os
import weakref
from contextlib import nullcontext, suppress
from functools import wraps
from types import SimpleNamespace

from rehearsal import guard
from rehearsal.cards import CARDS, CONTEXT_BYTES

guard.load()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from rehearsal.fake_gpu import FakeGpu  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensor  # noqa: E402
from torch.testing._internal.distributed import fake_pg  # noqa: E402, F401  (registers the backend)
from transformers.utils import import_utils  # noqa: E402

import outlast.workers.export  # noqa: E402, F401  (libraries probe for CUDA as they are imported)
from outlast.context.stepper import Stepper  # noqa: E402
from outlast.exports.quantize.calibration import Calibration  # noqa: E402
from outlast.inference import next_tokens, padded_batching  # noqa: E402
from outlast.inference.continuous_batching import ContinuousEngine  # noqa: E402
from outlast.inference.pending import PendingCompletion  # noqa: E402
from outlast.kernels.paged import PagedDecoder  # noqa: E402
from outlast.models.loading.nf4 import import_bitsandbytes  # noqa: E402
from outlast.training.learner import Learner  # noqa: E402
from outlast.workers.rank_scoring import RankScorer  # noqa: E402

import_bitsandbytes()
import bitsandbytes  # noqa: E402
from transformers.integrations import bitsandbytes as transformers_bitsandbytes  # noqa: E402

GPU = FakeGpu(room=lambda: room())
ANSWER_TOKENS = 2
"""No made-up token is a stop token, so answers are cut here. A batch peaks on its prompts, if those are long."""
GENERATED = []
"""The most sequences that each engine, or each padded batch, generated at once."""
SCORING_PEAKS = []
PLANTS = {
    "cpu tensor": lambda loss: loss + torch.ones(2).sum(0, keepdim=True),
    "item": lambda loss: loss.item(),
    "blocking copy": lambda loss: loss + torch.tensor([1.0], device=loss.device),
    "dtype": lambda loss: loss.view(1, 1) @ loss.view(1, 1).half(),
}
SAMPLING_PLANTS = {"host sampling": lambda logits: logits.softmax(1).cpu()}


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
    if gigabytes := os.environ.get("REHEARSAL_GB"):
        total = int(float(gigabytes) * 1e9)
        return total - GPU.allocated, total
    total = CARDS[name()].memory
    return total - CONTEXT_BYTES - GPU.allocated, total


def room():
    """The bytes that tensors may take. A worker that finds little free spreads over GPUs, which share one count."""
    free, total = memory()
    return total if "REHEARSAL_FREE_GB" in os.environ else min(free + GPU.allocated, FRACTION[0] * total)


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
            if isinstance(result, dict) and (plant := PLANTS.get(os.environ.get("REHEARSAL_PLANT"))):
                plant(result["loss"])
            return result

    return call


def read(tensor):
    """For the threads that store metrics, which the mode does not cover."""
    with nullcontext() if torch._C._len_torch_dispatch_stack() else torch._C._DisableTorchDispatch():
        if torch._C._len_torch_dispatch_stack():
            GPU.wait("it reads a value")
        return GPU.read(tensor)


class AllFinished(Exception):
    """Ends transformers' loop, which would go on for ever: it reads from the GPU whether all rows have finished."""


def generate_batch(model, batch, config, real=padded_batching._generate_batch):
    """Generate, and let the host read only a few numbers a row: its token, the likeliest others and a fingerprint."""
    GENERATED.append(len(batch))
    with GPU.reading_at_most(128 * len(batch)), suppress(AllFinished):
        real(model, batch, config)


def run_pass(engine, adapter, real=ContinuousEngine._run_pass):
    """The host may read as much as in `generate_batch`."""
    if not hasattr(engine, "index_in_generated"):
        engine.index_in_generated = len(GENERATED)
        GENERATED.append(0)
    GENERATED[engine.index_in_generated] = max(GENERATED[engine.index_in_generated], len(engine._running))
    with GPU.reading_at_most(128 * len(engine._running)):
        real(engine, adapter)


def choose_tokens(chosen, logits, completions, real=next_tokens.NextTokens.__init__):
    with GPU.never_waiting():
        if plant := SAMPLING_PLANTS.get(os.environ.get("REHEARSAL_PLANT")):
            plant(logits)
        real(chosen, logits, completions)


def append_token(completion, *arguments, real=PendingCompletion.append):
    real(completion, *arguments)
    if len(completion.tokens) == ANSWER_TOKENS:
        completion.cancel()


def record_tokens(hooks, *arguments, real=padded_batching._StepHooks.record_tokens, **options):
    finished = real(hooks, *arguments, **options)
    if all(completion.is_finished for completion in hooks._batch):
        raise AllFinished
    return finished


def quantize(*arguments, real=Calibration.quantize):
    """Calibration asks whether its statistics are finite, and would round without them if they were not."""
    GPU.affirms = True
    try:
        return real(*arguments)
    finally:
        GPU.affirms = False


def weight_in_4_bits(kind, data=None, *arguments, real=bitsandbytes.nn.Params4bit.__new__, **options):
    """A fake tensor cannot become bitsandbytes' subclass, so it is quantized at once and gets that class's state."""
    if not isinstance(data, FakeTensor):
        return real(kind, data, *arguments, **options)
    settings = {key: options[key] for key in ("blocksize", "compress_statistics", "quant_type", "quant_storage")}
    packed, state = bitsandbytes.functional.quantize_4bit(data, **settings)
    weight = torch.nn.Parameter(packed, requires_grad=False)
    vars(weight).update(settings, quant_state=state, bnb_quantized=True)
    return weight


def dequantized(weight, _state=None):
    """transformers knows a 4-bit weight by the name of its class."""
    return bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """SDPA as CUDA dispatches it. Without CUDA, torch would always compute and hold all the scores."""
    if query.is_cuda and torch.is_autocast_enabled("cuda"):
        query, key, value = (each.to(torch.get_autocast_dtype("cuda")) for each in (query, key, value))
    has_flash = CARDS[name()].capability >= (8, 0) and query.dtype != torch.float32 and attn_mask is None
    if query.is_cuda and has_flash:
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if not query.is_cuda or query.shape[1] != key.shape[1]:
        return REAL_ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    bias = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, bias, query.requires_grad, dropout_p, is_causal, scale=scale)[0]


def init_process_group(backend, real=dist.init_process_group, **options):
    return real(backend.replace("nccl", "fake"), **options)


def score_between_steps(*arguments, real=RankScorer._run):
    """Keep the peak of an eval on a rank apart from that of training, since each has its own estimate."""
    training_peak, resident = GPU.peak, GPU.allocated
    GPU.peak = resident
    try:
        return real(*arguments)
    finally:
        SCORING_PEAKS.append({"total": GPU.peak, "added": GPU.peak - resident})
        GPU.peak = training_peak


@atexit.register
def tell():
    told = {"calls": GPU.calls, "peak": GPU.peak, "fraction": FRACTION[0], "devices": sorted(GPU.devices)}
    told |= {"refusals": GPU.refusals, "generated": GENERATED, "scoring_peaks": SCORING_PEAKS}
    print(f"REHEARSAL {json.dumps(told)}", flush=True)


FRACTION = [1.0]
REAL_ATTENTION = torch.nn.functional.scaled_dot_product_attention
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
    "get_device_capability": lambda *_: CARDS[name()].capability,
    "get_device_properties": lambda *_: SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120),
    "is_bf16_supported": lambda including_emulation=True: including_emulation or CARDS[name()].capability >= (8, 0),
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
torch.nn.functional.scaled_dot_product_attention = attention
padded_batching._generate_batch = generate_batch
padded_batching._StepHooks.record_tokens, ContinuousEngine._run_pass = record_tokens, run_pass
next_tokens.NextTokens.__init__, PendingCompletion.append = choose_tokens, append_token
PagedDecoder.logits = never_waiting(PagedDecoder.logits)
Calibration.quantize = quantize
RankScorer._run = score_between_steps
# Calibration knows a weight by its address, which would be 0 for every fake tensor.
FakeTensor.data_ptr = lambda self: (self.untyped_storage()._cdata << 32) + self.storage_offset()
bitsandbytes.nn.Params4bit.__new__ = staticmethod(weight_in_4_bits)
transformers_bitsandbytes.dequantize_bnb_weight = dequantized
# transformers would skip its looks at values, which on a real GPU are waits.
import_utils.is_fake_tensor = lambda _: False
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)
# Moving a tied weight must leave it one.
torch.__future__.set_swap_module_params_on_conversion(True)
torch.utils.swap_tensors = swap_tensors
GPU.__enter__()
