"""The `trackers` section."""

from outlast.job.section import Section


class Wandb(Section):
    project: str = "outlast"
    """The W&B project."""
    layer_grad_norms: bool = False
    """Also report each layer's gradient norm."""


class Trackers(Section):
    wandb: Wandb | None = None
    """Weights & Biases."""
