"""The Modal launcher.

Begin with `scheduler.py`, which runs on the user's machine. `function.py` runs in the container.
"""
