"""What a test needs of its machine. CI must run every test, so there a lack is a failure."""

import os
from pathlib import Path

import pytest


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def sample_data():
    folder = os.environ.get("OUTLAST_TEST_DATA")
    if not (folder and Path(folder).is_dir()):
        lacking("set OUTLAST_TEST_DATA to the folder of sample data")
    return Path(folder).absolute()
