"""The pool of memory for activations."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.gradients import assert_same_gradients, gradients, random_model, random_rows, stock_losses
from support.jobs import spec_of

from outlast.devices.allocator import empty_activations
from outlast.job.loader import read_job
from outlast.kernels.backends import backend_for_job
from outlast.kernels.cpu import native
from outlast.kernels.cpu.matmul import (
    lora_a_gradient,
    grouped_gradient,
    grouped_matmul,
    matmul,
    grouped_kernel_suits,
    lora_b_gradient,
    weight_gradient,
    weight_gradients,
)
from outlast.kernels.cpu.operations import Attention
from outlast.kernels.cpu.prefixes import SharedPack
from outlast.kernels.forward import Forward
from outlast.models.sample import Sample


def test_activations_share_memory_only_once_every_view_has_gone():
    first = empty_activations((300, 997), torch.float32)
    address, view = first.data_ptr(), first[1:].T
    del first
    second = empty_activations((300, 997), torch.float32)
    assert second.data_ptr() != address
    del view
    assert empty_activations((410, 997), torch.float32).fill_(1).data_ptr() == address
    assert empty_activations((900, 997), torch.float32).fill_(1).sum() == 900 * 997
