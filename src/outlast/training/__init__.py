"""The built-in training loop. Private: see `outlast` for the public names.

Begin with `loop.py`. In each step a `BatchSource` (`batch_source.py`, `rl/`) gives samples, an objective
(`objectives/`) computes their loss, and the `Learner` takes its gradient over all ranks (`parallel/`) and updates the
weights (`optim/`). `planning/` settles defaults and memory beforehand, and `setup.py` builds the parts on each rank.
"""
