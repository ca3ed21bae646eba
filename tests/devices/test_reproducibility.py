"""Holding torch to deterministic kernels. The CPU stands in for a GPU: torch refuses `put_` on both."""

import pytest
import torch

from outlast.api.display import Display
from outlast.api.process_state import in_callers_process
from outlast.devices.cpu import Cpu
from outlast.devices.hardware import CPU
from outlast.devices.reproducibility import are_kernels_repeatable, dependable_kernels
from outlast.errors import InputError
from outlast.runs.journal.fallbacks import Fallback, FallbackError


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(Cpu, "is_always_deterministic", False)


def put():
    return torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


def global_modes():
    from torch._inductor import config

    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warns": torch.is_deterministic_algorithms_warn_only_enabled(),
        "fills": torch.utils.deterministic.fill_uninitialized_memory,
        "compiler": config.deterministic,
        "cudnn": torch.backends.cuda.cudnn_sdp_enabled(),
    }


def test_the_default_is_strict_for_torch_and_its_compiler_and_everything_is_put_back():
    before = global_modes()
    with pytest.raises(FallbackError, match="kernel for put_"), dependable_kernels(CPU, "auto", []):
        assert are_kernels_repeatable(CPU)
        during = global_modes()
        put()
    assert during == {"deterministic": True, "warns": False, "fills": False, "compiler": True, "cudnn": False}
    assert global_modes() == before


def test_after_the_fallback_the_operation_runs_unless_the_job_insists():
    with dependable_kernels(CPU, "auto", [Fallback.DETERMINISM]), pytest.warns(UserWarning, match="put_"):
        assert put().tolist() == [1, 0] and not are_kernels_repeatable(CPU)
    with pytest.raises(InputError, match="put_"), dependable_kernels(CPU, True, [Fallback.DETERMINISM]):
        put()


def test_a_notebook_gets_our_kernels_for_a_call_and_its_own_back():
    before = global_modes()
    with in_callers_process(Display()):
        during = global_modes()
    assert during["deterministic"] and during["warns"] and not during["cudnn"]
    assert global_modes() == before and before["cudnn"] and not before["deterministic"]
