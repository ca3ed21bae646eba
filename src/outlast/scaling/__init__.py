"""Scaling laws: from small runs, forecast the best size and the loss of a large run.

Begin with `law.py`, which fits the law. `sources.py` and `tables.py` give it its runs, and `chart.py` draws the fit.
"""
