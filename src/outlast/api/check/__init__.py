"""`outlast.check`: what a job's data looks like to the model, and what its run will need.

Begin with `report.py`. `values.py` gathers the facts, `sections.py` words them, and `rendering.py` lays them out.
"""
