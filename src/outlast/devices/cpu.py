"""The CPU as a device to compute on."""

import torch

from outlast.devices.base import Hardware
from outlast.system import machine, memory


class Cpu(Hardware):
    """All of the machine's cores, with its main memory."""

    is_gpu = False
    precision_without_bf16 = "fp32"
    is_always_deterministic = True
    process_group_backend = "gloo"
    saturating_matmul_size = 1024
    scoring_batch_tokens = 512  # A larger batch leaves the processor's cache, and gains nothing.
    generation_batch_rows = 32
    decoder_batch_rows = 64
    prefill_tokens = 480
    generation_batch_bytes = 2 << 30

    def name(self) -> str:
        return f"{machine.cpu_model()} ({torch.backends.cpu.get_cpu_capability()})"

    def has_bf16(self) -> bool:
        return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()

    def total_memory(self) -> int:
        return memory.total_bytes()

    def available_memory(self) -> int:
        return memory.available_bytes()

    def peak_memory(self) -> int:
        return memory.peak_resident_bytes()

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
