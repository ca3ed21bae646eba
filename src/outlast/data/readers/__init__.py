"""From a path in a job to rows, each with its file and line. Nothing here knows what a row's columns mean.

Begin with `sources.find_files`, which lists the files, and `file_formats.read_file`, which opens a file and passes it
to the reader of its file format: `json_rows`, `csv_rows`, `xlsx_rows` or `parquet_rows`.
"""
