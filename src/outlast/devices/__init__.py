"""The processor or GPU that a process computes on. Outside `kernels/cuda/`, only this package names CUDA.

Begin with `hardware.py`: `hardware_of(device)` gives all that differs between kinds of device, which `base.py` declares
and `cpu.py` and `cuda.py` supply. `gpus.py` counts and selects GPUs, and `transfers.py` copies to and from them.
`reproducibility.py` chooses the kernels that a model may use, and `private_api.py` lists our uses of torch's insides.
"""
