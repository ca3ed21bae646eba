"""Other libraries' training loops under outlast. Private: see `outlast` for the public names.

Begin with `trainer_callback.py`, which saves and resumes transformers' `Trainer`.
"""
