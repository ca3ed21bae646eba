"""The ways to start ranks and workers. Private: see `outlast` for the public names."""
