"""Finding a model, knowing what it is made of, and loading it.

Begin with `loading/loader.py`, which builds the model that a job names. `hub/` finds its files, `configs.py` reads its
config, and `chat/` has its tokenizer and chat template. `families.py` says what is known of each type of model, and
`sample.py` what a model is given to learn from.
"""
