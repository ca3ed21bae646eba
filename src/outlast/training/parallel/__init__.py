"""Sharing one step among ranks. Begin with `strategies.py`, which chooses between `Replicated` and `Sharded`.

Every rank knows the whole step's examples, so each can weight its own without a collective. Gradients are summed.
"""
