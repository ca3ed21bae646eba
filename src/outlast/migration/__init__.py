"""All that outlast knows of its earlier releases' models and data. Every other module sees a run in today's form.

Begin with `recorded_values.py`. This package needs the run's model and data, so set-up applies it, and the next claim
records what it finds. What can be converted as a run is opened is in `runs/journal/migrate.py`. No journal entry is
ever rewritten.
"""
