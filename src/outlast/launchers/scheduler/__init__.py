"""What Slurm, Kubernetes and Modal have in common: the run is submitted as a job, with its supervisor inside.

Begin with `interface.py`, which says what a new scheduler must provide. On the user's machine, `submit.py` submits the
job and follows it. Inside the job, `in_job.py` reads the request, and `launcher.py` starts ranks and evals.
`containers.py` adds what a job in containers needs, and `queued.py` writes the journal entries of a run that waits.
"""
