"""The built-in training loop, with its data and models. Private: see `outlast` for the public names."""
