"""Statistics: the 95% interval of a score, and of the difference between two models on the same rows.

Begin with `intervals.py`. `paired.py` compares two models, and `f1.py` does both for macro F1. Commands and the
supervisor import this package, so NumPy and SciPy are imported only inside the functions that need them.
"""
