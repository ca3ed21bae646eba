import os
import signal
from contextlib import closing

import pytest
from support.runs import is_gone
from support.trackers import SECRET, Receiver, follower_pid


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("OUTLAST_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with closing(Receiver()) as server:
        yield server


@pytest.fixture(autouse=True)
def no_follower_lingers(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.delenv("WANDB_DIR", raising=False)
    yield
    for name in ("wandb", "tensorboard", "webhook"):
        if (pid := follower_pid(tmp_path / "run", name)) and not is_gone(pid):
            os.kill(pid, signal.SIGKILL)
