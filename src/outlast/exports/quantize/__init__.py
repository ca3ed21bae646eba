"""Quantizing weights for the formats that store fewer than 16 bits.

Begin with `schemes.py`, which quantizes one matrix. `calibration.py` chooses the rows for GPTQ and is what the formats
call, and `blocks.py` runs the model on those rows to see each matrix's inputs.
"""
