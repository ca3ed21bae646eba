"""What is settled before the first step.

Begin with `plan.py`, which resolves a job's defaults and finds the user's mistakes without loading any weights.
`execution.py` chooses how the ranks use their hardware, from the estimates in `memory.py`.
"""
