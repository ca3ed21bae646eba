"""A library that only reports a version stands in for NVIDIA's driver."""

import subprocess

import pytest
import torch

from outlast.devices import driver
from outlast.devices.hardware import CPU
from outlast.errors import InputError
from outlast.job.settings.job import Compute
from outlast.workers import machine


@pytest.fixture
def install_driver(monkeypatch, tmp_path):
    def install(cuda_version):
        source = f"int cuDriverGetVersion(int *version) {{ *version = {cuda_version}; return 0; }}"
        library = tmp_path / f"driver-{cuda_version}.so"
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True)
        monkeypatch.setattr(driver, "_LIBRARY", str(library))

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(machine, "machine_has_gpus", lambda env: env.get("CUDA_VISIBLE_DEVICES") != "")
    return install


def test_a_job_that_asked_for_nothing_does_not_train_on_the_cpu_because_of_an_old_driver(install_driver):
    install_driver(12040)
    cause = r"CUDA 13\.0, which needs NVIDIA driver 580 or later, .* up to CUDA 12\.4\. Update the driver, or install"
    with pytest.raises(InputError, match=f"{cause} .*torch==2.10.* set CUDA_VISIBLE_DEVICES to nothing"):
        machine.check_gpu(CPU, Compute(), is_asked_for=False)
    assert machine.check_gpu(CPU, Compute(env={"CUDA_VISIBLE_DEVICES": ""}), is_asked_for=False) is None


def test_a_driver_of_the_same_major_version_or_none_at_all_is_not_blamed(install_driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    install_driver(12020)
    assert driver.why_driver_is_too_old() is None
    monkeypatch.setattr(driver, "_LIBRARY", "no-such-driver.so")
    assert driver.why_driver_is_too_old() is None
