"""The kernels of other libraries that the packed backend uses on a GPU.

Begin with `kernels.py`, which chooses among them. `attention.py` calls torch's two kernels for packed samples,
`liger.py` calls Liger's, `trials.py` compares each with plain torch on the GPU at hand, and `compiler.py` has
`torch.compile`.
"""
