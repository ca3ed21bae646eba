"""The old place of `check/values.py`, until its callers have moved."""

from outlast.api.check.values import build_report

__all__ = ["build_report"]
