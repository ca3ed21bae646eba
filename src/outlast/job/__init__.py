"""What a job is: its settings, and reading them from files. Private: see `outlast` for the public names."""
