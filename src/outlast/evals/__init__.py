"""Scoring a model. Private: see `outlast` for the public names."""
