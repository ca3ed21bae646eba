"""The old place of `models/run_models.py`, until its callers have moved."""

from outlast.api.models.run_models import model_at

__all__ = ["model_at"]
