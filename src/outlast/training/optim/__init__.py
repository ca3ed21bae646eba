"""Updating the weights. Begin with `optimizer.py`; `schedule.py` gives each step its examples and learning rate."""
