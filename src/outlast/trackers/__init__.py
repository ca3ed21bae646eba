"""Feeding W&B, TensorBoard and webhooks from a run folder. Private: see `outlast` for the public names."""
