"""Scoring a model. Each type of eval has a file: `loss`, `generate`, `icl`, `gauntlet` and `harness`.

Begin with `evaluator.py`, which lists the types in `EVALS` and runs a job's evals. Each type is a `PreparedEval`.
"""
