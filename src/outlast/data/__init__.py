"""From the user's files to batches of examples. Private: see `outlast` for the public names."""
