"""Checking, repairing and deleting the files of a run.

`verify` checks every hash, and `salvage` notices a journal that was cut short. `gc` deletes, asking `own_files` which
files the run wrote and `dependents` who still needs them. `export_links` keeps the folders `exports/<name>` current.
"""
