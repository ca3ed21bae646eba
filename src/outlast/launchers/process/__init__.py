"""Starting our own processes on this machine. Every launcher ends up here.

Begin with `children.py`, which starts the processes of one task. `spawner.py` makes each process, and `output.py`
stores what it prints.
"""
