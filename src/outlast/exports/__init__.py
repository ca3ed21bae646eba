"""Turning a checkpoint into a model that can be shipped. Private: see `outlast` for the public names."""
