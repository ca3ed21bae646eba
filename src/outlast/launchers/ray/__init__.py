"""Ray is an extra, so only a job that names it imports `launcher` and `actors`."""
