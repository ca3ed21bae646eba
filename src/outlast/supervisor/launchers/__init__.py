"""Only for the batch scripts that version 0.1.0 queued, which name `slurm_job`."""
