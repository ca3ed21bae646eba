"""The team's queue: users and their budgets, whose turn it is, and the processes of the runs that have started.

Begin with `database.py` for the tables, and `ledger.py` for the transactions on them. `dispatcher.py` is the loop that
starts runs and charges for them. A slot holds one rank, and a run's turn lasts from being queued until it ends.
"""
