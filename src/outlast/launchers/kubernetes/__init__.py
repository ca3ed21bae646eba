"""`scheduler` runs on the user's machine, and `pods` inside the Job."""
