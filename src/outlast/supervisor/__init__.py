"""The process that starts, watches and stops the others. Private: see `outlast` for the public names."""
