"""Using a model in the caller's own process: chatting with it, scoring it, exporting it and checking its exports.

Begin with `run_models.py`, which finds the models that a run holds, and `loaded_model.py`, which generates with one.
"""
