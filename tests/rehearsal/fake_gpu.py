"""A GPU whose tensors have shapes, dtypes and devices but no values. Tensors on the CPU stay real.

It refuses what CUDA would, counts memory and traffic, runs out of memory, and knows when the host would wait for it.
"""

import math
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401  (registers their shapes)
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class HostWaitError(RuntimeError):
    pass


def made_up(tensor):
    """What the host reads from the GPU."""
    return torch.full(tensor.shape, int(tensor.is_floating_point()), dtype=tensor.dtype)


def is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class FakeGpu(TorchDispatchMode):
    def __init__(self, room):
        """`room()` gives the bytes that tensors may take."""
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.calls, self.traffic = Counter(), Counter()
        self.allocated = self.peak = self.refusals = 0
        self.room, self.largest_read = room, math.inf
        self.index, self.pinned, self.may_wait = 0, set(), True
        self.devices, self._sizes, self._shapes, self.affirms = set(), {}, {}, False

    @contextmanager
    def never_waiting(self):
        before, self.may_wait = self.may_wait, False
        try:
            yield
        finally:
            self.may_wait = before

    @contextmanager
    def reading_at_most(self, numbers):
        before, self.largest_read = self.largest_read, numbers
        try:
            yield
        finally:
            self.largest_read = before

    def read(self, tensor):
        if tensor.numel() > self.largest_read:
            raise HostWaitError(f"the host reads {list(tensor.shape)} numbers from the GPU for one token")
        if (shape := self._shapes.get(tensor.untyped_storage()._cdata)) is not None:
            return shape.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).clone()
        return made_up(tensor).fill_(True) if self.affirms and tensor.dtype == torch.bool else made_up(tensor)

    def wait(self, why):
        if not self.may_wait:
            raise HostWaitError(f"the host waits for the GPU inside a step: {why}")

    def count(self, storage):
        """Call it for new memory, and again when that is resized."""
        growth = storage.nbytes() - self._sizes.get(key := storage._cdata, 0)
        if growth > 0 and self.allocated + growth > self.room():
            self.refusals += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {growth:,} beside {self.allocated:,}.")
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key).atexit = False
        self.allocated += growth
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.allocated)

    def is_counted(self, storage):
        return storage._cdata in self._sizes

    def _free(self, key):
        self.allocated -= self._sizes.pop(key)
        self._shapes.pop(key, None)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        if function is torch.ops.prim.device.default:
            return arguments[0].fake_device
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        if not is_cuda(options.get("device")) and not any(isinstance(each, FakeTensor) for each in tensors):
            return function(*arguments, **options)
        if is_cuda(options.get("device")) and torch.device(options["device"]).index is None:
            options["device"] = torch.device("cuda", self.index)
        self.calls[function.overloadpacket.__name__] += 1
        result = self._run(function, arguments, options, tensors)
        for each in tree_leaves(result):
            if isinstance(each, FakeTensor):
                self.count(each.untyped_storage())
                self.devices.add(each.fake_device.index)
        return result

    def _run(self, function, arguments, options, tensors):
        kind, real = function.overloadpacket, [each for each in tensors if not isinstance(each, FakeTensor)]
        if kind is aten._local_scalar_dense:
            self.wait("it reads a value")
            return self.read(arguments[0]).item()
        if kind is aten.equal:
            self.wait("it reads a value")
            return False
        if kind is aten.copy_ and real:
            self._cross(real[0], len(arguments) > 2 and arguments[2])
            torch.broadcast_shapes(arguments[0].shape, arguments[1].shape)
            return arguments[0].copy_(self.read(arguments[1])) if arguments[0] is real[0] else arguments[0]
        if kind is aten._to_copy and options.get("device") and is_cuda(options["device"]) == bool(real):
            source, dtype = arguments[0], options.get("dtype") or arguments[0].dtype
            self._cross(source if real else None, options.get("non_blocking"))
            if not real:
                return self.read(source).to(options["device"], dtype)
            with self.fake:
                copy = torch.empty(source.shape, dtype=dtype, device=options["device"])
            if source.shape == (2,) and dtype == torch.int64:  # A packed weight's shape is stored so, and read back.
                self._shapes[copy.untyped_storage()._cdata] = source.clone()
            return copy
        if kind in INDEXING and real:
            self.wait("it indexes across devices")
            if not isinstance(arguments[0], FakeTensor):
                raise RuntimeError("a tensor on the CPU is indexed with one on the GPU")
        self._check(kind, arguments, tensors)
        if kind is aten._efficient_attention_backward:  # Its stand-in has other parameters than it has itself.
            assert len({(each.shape, each.dtype) for each in (*arguments[:4], arguments[5])}) == 1
            with self.fake:
                return *(each.new_empty(each.shape) for each in arguments[1:4]), None
        if function is aten.addmm.dtype_out:  # It has no stand-in.
            return options["out"]
        if kind is aten._fused_sgd_:  # It has no stand-in.
            assert not real and len({each.device for each in tensors}) == 1
            return None
        try:
            with self.fake:
                return function(*arguments, **options)
        except DynamicOutputShapeException:
            self.wait(f"the shape of {function} depends on values")
            result = function(*tree_map_only(FakeTensor, made_up, arguments), **options)
            with self.fake:
                return tree_map_only(torch.Tensor, lambda t: tensors[0].new_empty(t.shape, dtype=t.dtype), result)

    def _cross(self, on_host, non_blocking):
        """A copy between the host and the GPU. torch pins the target of one that it allocates itself."""
        is_pinned = on_host is None or on_host.untyped_storage().data_ptr() in self.pinned
        if not (non_blocking and is_pinned):
            self.wait("a copy blocks" if is_pinned else "a copy uses memory that is not pinned")

    def _check(self, kind, arguments, tensors):
        """What CUDA's kernels refuse and their stand-ins do not."""
        if kind is aten.addmm and torch.float32 in arguments[3:]:  # The sum is in fp32, and the factors need not be.
            assert arguments[0].dtype == torch.float32 and (arguments[1].dtype, len(tensors)) == (torch.float16, 4)
            tensors = arguments[1:3]
        if kind in MATMULS and len({each.dtype for each in tensors}) > 1:
            raise RuntimeError(f"{kind} of {[each.dtype for each in tensors]}")
        if kind is aten._flash_attention_forward:
            query, key, value, starts = arguments[:4]
            if torch.cuda.get_device_capability()[0] < 8:
                raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
            assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.bfloat16, torch.float16)
            assert starts.dtype == torch.int32 and starts.is_cuda and query.shape[1] % key.shape[1] == 0
            assert all(each.ndim == 3 and each.stride(2) == 1 for each in (query, key, value))
            if query.shape[2] % 8 or query.shape[2] > 256:
                raise RuntimeError("head_size must be a multiple of 8, and at most 256")
        if kind is aten._efficient_attention_forward:
            query, key, value, _, starts = arguments[:5]
            assert query.dtype == key.dtype == value.dtype and query.shape == key.shape == value.shape
            assert starts.dtype == torch.int32 and starts.is_cuda and len(query) == 1
            if query.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] < 8:
                raise RuntimeError("cutlassF: no kernel found to launch!")
        if kind._qualified_op_name.startswith("c10d::"):
            largest = max(tensors, key=lambda each: each.nbytes)
            self.traffic[kind.__name__.strip("_").removesuffix("_base"), largest.dtype] += largest.nbytes
