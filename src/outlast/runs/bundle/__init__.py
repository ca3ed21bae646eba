"""Taking a job's local files to the machines that run it.

`files` chooses the files that a job needs. `transfer` carries them through the run folder to containers.
`stored_files` keeps the run's own copies of the frames and functions that were given from Python.
"""
