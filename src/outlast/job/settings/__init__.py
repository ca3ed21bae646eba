"""The sections of a job, as frozen pydantic models. Begin with `job.py`, which holds all the others.

Each field's docstring is its entry in the manual's page of settings, so it is written for users.
"""
