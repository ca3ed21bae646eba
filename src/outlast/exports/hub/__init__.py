"""Uploading an export to the Hugging Face hub.

Begin with `push.py`, which talks to the hub. `repository.py` decides which files are added and which are deleted.
"""
