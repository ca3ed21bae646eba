"""Lets a test run a file of its own inside each rank, which its reward functions are not. The template imports this.

OUTLAST_TEST_IN_RANK names the file.
"""

import os
import runpy

from outlast.training import loop


def _train(*arguments, usual=loop.train, **options):
    if "OUTLAST_TEST_IN_RANK" in os.environ:
        runpy.run_path(os.environ["OUTLAST_TEST_IN_RANK"])
    usual(*arguments, **options)


loop.train = _train
