import os
from pathlib import Path

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    CUDA_VISIBLE_DEVICES=os.environ.get("OUTLAST_TEST_GPUS", ""),
    # Tiny models gain nothing from threads, and tests run side by side.
    OMP_NUM_THREADS="1",
)


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["OUTLAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public sample files, which are not part of this repository."""
    if not os.environ.get("OUTLAST_TEST_DATA"):
        pytest.skip("set OUTLAST_TEST_DATA to the folder of sample data")
    return Path(os.environ["OUTLAST_TEST_DATA"]).absolute()
