"""`Run.predict`: a model's answer to each of many rows, returned as dicts or written to a file that survives a kill.

Begin with `predict.py`. `answerer.py` generates the answers, `labeller.py` turns a classifier's into labels, and
`answered_rows.py` puts them beside the rows' cells.
"""
