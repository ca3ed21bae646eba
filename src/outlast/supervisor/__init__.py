"""The process that starts, watches and stops a run's ranks and workers, and is the only writer of its journal.

Begin with `start.py`, which leads through `claim.py` to `loop.py`. Every decision is made in `policy.py`, a pure
function. This package never imports torch.
"""
