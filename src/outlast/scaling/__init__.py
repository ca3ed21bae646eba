"""Scaling laws: from small runs, the best size and the loss of a large one."""
