"""From each source's examples to what a run trains on: the validation split, the order of examples, and batches.

Begin with `training_data.load_data`. It holds rows out with `split`, and gives the `order` in which the rest are
taken. `branches` continues that order when a run branches onto other data, and `batches` divides a step's examples.
"""
