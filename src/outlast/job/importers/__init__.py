"""`outlast import`: turning other tools' config files into a job file.

Begin with `convert.py`. It reads each file as a `Config`, and the module of the file's tool copies its settings into a
`Draft`. The files are read as data: nothing that they name is imported or run.
"""
