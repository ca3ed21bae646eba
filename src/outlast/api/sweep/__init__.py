"""`outlast.sweep`: running every combination of some settings, and ranking the runs.

Begin with `runner.py`. `grid.py` makes the jobs, `table.py` ranks the runs, and `csv_file.py` saves the table.
"""
