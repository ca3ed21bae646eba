"""A model as a classifier: always a label, how sure the model is of it, and the baselines that it has to beat.

Begin with `classifier.py`, through which both the eval and `predict` get their labels. `prepared.py` is the `generate`
eval with `match: label`.
"""
