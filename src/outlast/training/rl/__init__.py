"""Reinforcement learning: samples that the model generates itself, and the rewards that they earn.

Begin with `source.py`, the `BatchSource` of such samples. `environment.py` has the model answer prompts and rewards
the answers, and `advantages.py` turns rewarded answers into samples. The loss is an objective like any other.
"""
