"""Everything between the user's files and the examples that a model is trained on or asked to answer.

A row passes through four packages, in this order:

- `readers` finds the files, and reads rows from each file format (JSON Lines, CSV, Parquet and others).
- `formats` recognises the row's dataset format (OpenAI chat, Alpaca and others), and gives a document, a conversation
  or a preference pair.
- `tokenize` turns those into tokens with a loss mask, caches them, and fits them to `seq_len`.
- `sampling` holds out validation and test rows, and decides the order of the examples and their batches.

Two more packages build on those: `prompting` makes prompts for generation, and `inspect` describes data for
`outlast init` and `outlast check`. Begin with `load_data` in `sampling/training_data.py`.
"""
