"""The Kubernetes launcher.

Begin with `scheduler.py`, which runs on the user's machine; `pods.py` runs inside the Job. `manifests.py` makes the
objects, `kubectl.py` sends and fetches them, and `status.py` reads their state. `memory_kills.py` tells the
supervisor of a container that ran out of memory.
"""
