"""`scheduler` runs on the user's machine, and `function` in Modal's container."""
