"""The forward pass: the same loss and gradients as a model's own, in less time and memory.

Begin with `forward.py`, whose `Forward` is all that an objective uses. `backends.py` has the table of the ways to run a
model, and chooses one. Each has a `Runner`, in `plain.py`, `packed.py` or `fused.py`. `cpu/` holds our C kernels, and
`cuda/` the kernels of other libraries that take their place on a GPU.
"""
