"""Judging a model's answers: matches, which compare an answer with its row, and the rewards that are built on them.

Begin with `matches/`. The `generate` eval and the rewards of `rewards.py` use the same matches, so a model is trained
and scored by one rule. `results.py` holds metrics with their standard errors.
"""
