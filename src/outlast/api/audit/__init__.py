"""`outlast.audit`: the rows of a run's files whose answers are likely to be wrong.

Begin with `report.py`, and then `suspects.py`, which weighs the evidence from `label_noise.py` and `evidence.py`.
"""
