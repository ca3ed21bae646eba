"""The command line. Private: see `outlast` for the public names."""
