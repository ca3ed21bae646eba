"""The journal, which is the truth about a run, and the messages between a run's processes.

Begin with `entries`, the decisions that can be recorded. `journal` writes and reads them, and `state` folds them into a
`RunState`. `messages` and `metadata` are what ranks and workers tell the supervisor, and `migrate` reads what earlier
releases wrote.
"""
