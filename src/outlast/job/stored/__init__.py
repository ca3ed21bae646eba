"""Frames and functions that a job holds as Python objects, turned into files that are named by their content.

Begin with `objects.py`, which replaces each object in a job with a `stored://` path. `frames.py` and `functions.py`
make the files' content, and `files.py` keeps the files in this machine's cache. A run keeps its own copies, through
`runs/bundle/stored_files.py`.
"""
