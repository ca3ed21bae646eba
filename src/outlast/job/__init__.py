"""What a job is: its settings, how they are read from a file or a dict, and what makes two jobs the same run.

Begin with `settings/job.py` for the settings, and with `loader.py` for reading them. `stored/` handles the frames and
functions that a dict may hold, and `importers/` converts other tools' files.
"""
