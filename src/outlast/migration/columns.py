"""The columns that a run of an earlier release passed over, and that are refused today."""

from outlast.data.formats.row_errors import UnreadColumn
from outlast.data.sampling.training_data import source_at, training_sources
from outlast.job.resolved import ModelJob
from outlast.training.objectives import data_spec


def with_unread_columns_ignored(job: ModelJob) -> ModelJob:
    """Return `job` with every column that today's readers refuse added to `data.ignore`.

    A row reports only the first such column, so the files are read again until no further column is reported.
    """
    while unread := _unread_columns(job) - set(job.data.ignore):
        job = job.changed(data={"ignore": [*job.data.ignore, *sorted(unread)]})
    return job


def _unread_columns(job: ModelJob) -> set[str]:
    """Return the columns for which rows of the job's training and validation files are refused."""
    data = data_spec(job)
    sources = list(training_sources(data))
    if isinstance(data.validation, list):
        sources += [source_at(path, data, "data.validation") for path in data.validation]
    meanings = (entry.parsed for source in sources for entry in source.entries())
    return {meaning.column for meaning in meanings if isinstance(meaning, UnreadColumn)}
