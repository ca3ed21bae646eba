"""The tuned path: the same loss and gradients as a model's own forward pass, in less time and memory."""
