"""Our own kernels for CPUs, and the forward passes that are built from them.

Begin with `model.py`, the forward pass for training, or `decoder.py`, the one for generating. The kernels are the C
files in `csrc/`, which `native.py` compiles on first use. The other modules make them differentiable.

Throughout, tensors are [tokens, ...], and a name that begins with `d_` is the gradient of the loss for that tensor. A
LoRA adapter computes `x @ lora_a.T @ lora_b.T`, and `low_rank` is the narrow value between its two matmuls.
"""
