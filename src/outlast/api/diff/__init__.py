"""`outlast.diff`: whether model B is better than model A, and the rows that they answer differently.

Begin with `compare.py`. Two runs may have scored different rows: `two_runs.py` then finds those that neither trained
on, and scores each model on the ones that it lacks.
"""
