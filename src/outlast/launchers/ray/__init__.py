"""The Ray launcher. `outlast run` is the supervisor, and each node's agent is a Ray actor.

Begin with `launcher.py`. `placement.py` divides the ranks among the cluster's machines, and `actors.py` runs the
agents. Ray is an extra, so only a job that names it imports `launcher` and `actors`.
"""
