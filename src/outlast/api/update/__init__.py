"""`outlast.update`: a run's job again on its rows and on new ones, with the old model compared to the new.

Begin with `updating.py`. `new_rows.py` makes the new job, whose split keeps the old run's held-out rows.
"""
