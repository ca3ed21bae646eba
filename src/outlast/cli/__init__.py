"""The `outlast` command. Each command has a file, which parses its arguments, calls its function in `api` and prints.

Begin with `main.py`. The files reach their functions through `outlast`, which imports each on first use, so `--help`
stays quick.
"""
