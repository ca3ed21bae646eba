"""From a row's columns to what it holds: a document, a conversation or a preference pair.

Begin with `source.Source.entries`, which streams the rows of one path. `interpret.parse_row` does the work for each
row: `columns` applies the job's column settings, `catalog` recognises the dataset format, and `conversions` and `turns`
bring it to the one form in `conversation`. `verdicts` leaves out the rows whose answers are marked as bad.
"""
