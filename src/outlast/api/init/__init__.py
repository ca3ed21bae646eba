"""`outlast.init`: a job for the user's rows, which runs as it is.

Begin with `starter_job.py`. `reading_settings.py` chooses how the rows are read, `training_settings.py` all the rest,
and `draft.py` holds the settings meanwhile and writes them as YAML.
"""
