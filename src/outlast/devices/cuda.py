"""A GPU that torch drives through its CUDA interface."""

import math

import torch

from outlast.devices.base import Hardware


class CudaGpu(Hardware):
    """One GPU. A `device` with no index stands for the process's current GPU."""

    is_gpu = True
    precision_without_bf16 = "fp16"
    is_always_deterministic = False
    process_group_backend = "cpu:gloo,cuda:nccl"
    saturating_matmul_size = 8192
    scoring_batch_tokens = 8192
    generation_batch_rows = 128
    decoder_batch_rows = 128
    prefill_tokens = 4096
    generation_batch_bytes = math.inf

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def has_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def total_memory(self) -> int:
        _, total = torch.cuda.mem_get_info(self.device)
        return total

    def available_memory(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = torch.cuda.get_per_process_memory_fraction(self.device.index) * total
        # What torch's allocator has cached is not free to others, but this process can use it again.
        within_reach = free + torch.cuda.memory_reserved(self.device)
        return int(min(within_reach, allowed)) - torch.cuda.memory_allocated(self.device)

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed(seed)
