"""From a model's files, or from a seed, to a torch module with the weights that a run or an eval needs.

Begin with `loader.py`. It takes the model at step 0 from `starting_model.py`, adds LoRA with `adapters.py`, and decides
with `placement.py` which devices hold it. `slices.py` does the same for one rank's share of a sharded model.
"""
