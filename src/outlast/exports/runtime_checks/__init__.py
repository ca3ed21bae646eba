"""`verify --runtime`: sending a job's rows to an export in a real runtime, and comparing the replies with our own.

Begin with `check.py`. `agreement.py` compares one reply, and tells a rounding difference from a fault.
"""
