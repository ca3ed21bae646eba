"""The Slurm launcher.

Begin with `scheduler.py`, which runs on the login node. Inside the job, `batch_job.py` is the entry point, and
`launcher.py` starts ranks and evals. `commands.py` calls Slurm's programs, and `replies.py` parses what they print.
"""
