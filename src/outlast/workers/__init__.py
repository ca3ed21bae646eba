"""The entry points of the processes that a supervisor starts. Private: see `outlast` for the public names."""
