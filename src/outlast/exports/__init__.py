"""Turning a checkpoint into a model that can be shipped, and checking that the result behaves as it did in training.

Begin with `exporter.py`, which has the steps of an export. `formats/` writes the files from an `ExportSource`,
`quantize/` rounds weights, `card.py` describes the result, `hub/` uploads it, and `runtime_checks/` tries it in the
`runtimes/`.
"""
