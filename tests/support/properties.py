"""Settings for the kernels' property tests, which must also run on an emulated processor."""

import os

from hypothesis import settings


def seeded(examples):
    """The same examples in every run, and no more of them than KERNEL_TEST_EXAMPLES allows."""
    allowed = int(os.environ.get("KERNEL_TEST_EXAMPLES", examples))
    return settings(derandomize=True, deadline=None, max_examples=min(examples, allowed))
