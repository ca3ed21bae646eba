"""All that outlast knows of its earlier releases. Every other module sees a stored run in today's form.

`records` is applied when a run is opened, and needs no torch. The rest needs the run's model and data, so set-up
applies it, and the next claim records what it finds. No journal entry is ever rewritten.
"""
