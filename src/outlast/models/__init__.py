"""Finding, loading and running a model. Private: see `outlast` for the public names."""
