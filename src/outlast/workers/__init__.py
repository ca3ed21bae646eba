"""The entry points of the processes that a supervisor starts. Private: see `outlast` for the public names.

Begin with `main.py`, which reads a task and runs its role: `prepare.py`, `rank.py`, `eval.py` or `export.py`.
`template.py` is the process that they are forked from.
"""
