"""`scheduler` runs on the login node, and `batch_job` and `launcher` inside the job."""
