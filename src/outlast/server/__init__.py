"""The dashboard, and the queue that a team shares. Private: see `outlast` for the public names."""
