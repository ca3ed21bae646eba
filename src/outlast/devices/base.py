"""What differs between kinds of device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

Device = torch.device | str


@dataclass(frozen=True)
class Hardware(ABC):
    """One device, with the facts and operations that depend on its kind. Each kind of device is a subclass."""

    device: torch.device

    is_gpu: ClassVar[bool]
    precision_without_bf16: ClassVar[str]
    """The precision that `auto` stands for on a device that cannot multiply in bf16."""
    is_always_deterministic: ClassVar[bool]
    """Whether every kernel repeats its result bit for bit, even without `train.deterministic`."""
    process_group_backend: ClassVar[str]
    """The `backend` argument of `torch.distributed.init_process_group`."""
    saturating_matmul_size: ClassVar[int]
    """The side of square matrices that are large enough to multiply at the device's peak speed."""
    scoring_batch_tokens: ClassVar[int]
    """How many tokens a likelihood eval scores in one batch by default."""
    generation_batch_rows: ClassVar[int]
    """The most sequences that a padded batch for transformers' `generate` has by default."""
    decoder_batch_rows: ClassVar[int]
    """The most sequences that a decoder of ours generates at once by default."""
    prefill_tokens: ClassVar[int]
    """How many prompt tokens a decoder's pass takes. With more, the answers under way would stall for longer."""
    generation_batch_bytes: ClassVar[float]
    """The most memory that a batch of sequences gets to be generated in, however much the device has."""

    @abstractmethod
    def name(self) -> str:
        """Return the model name of the processor or GPU, as people know it."""

    @abstractmethod
    def has_bf16(self) -> bool:
        """Return whether the hardware multiplies in bf16. Emulation does not count."""

    @abstractmethod
    def total_memory(self) -> int:
        """Return the bytes of memory that the device has, used or free."""

    @abstractmethod
    def available_memory(self) -> int:
        """Return the bytes of the device's memory that this process could still allocate."""

    @abstractmethod
    def peak_memory(self) -> int:
        """Return the most bytes of the device's memory that this process has held at one time."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed torch's random generator for the CPU, and the device's own generator if it has one."""
