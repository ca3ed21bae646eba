"""Deciding whether a submitted job may join the queue.

Begin with `submission.submit`. It calls `job_checks` for the job's settings and paths, and `file_checks` for the
contents of its uploads. Together they keep a user who is not trusted from running code or reading others' files.
"""
