"""Warning that a job's validation rows have other labels than its training rows."""

from outlast.data.formats.columns import quoted_names
from outlast.data.prompting.prompts import answers_in, training_answers
from outlast.data.sampling.training_data import source_at
from outlast.grading.matches.labels import MAX_LABELS
from outlast.job.resolved import DataSpec
from outlast.job.stored.files import StoredFile

_ROWS_READ = 5000
_MIN_ROWS_PER_LABEL = 4
_MAX_SHOWN = 3


def label_warnings(data: DataSpec) -> list[str]:
    """Return a warning if the training answers are a few labels, and no answer of a validation frame is among them.

    Converting between libraries does this easily: a `ClassLabel` is read as its name, and in pandas is a number.
    """
    if not isinstance(data.validation, list):
        return []
    paths = [*data.validation, *(source.path for source in data.train)]
    if not any(map(StoredFile.named_by, paths)):
        return []
    answers = [answer.strip() for answer in training_answers(data, _ROWS_READ)]
    labels = set(answers)
    if not labels or len(labels) > min(MAX_LABELS, len(answers) // _MIN_ROWS_PER_LABEL):
        return []
    warnings = []
    for path in data.validation:
        source = source_at(path, data, "data.validation")
        held_out = {answer.strip() for answer in answers_in(source, not data.prompts, _ROWS_READ)}
        if held_out and held_out.isdisjoint(labels):
            warnings.append(
                f"{source.name}: none of its answers, such as {_examples(held_out)}, is a training label, such as "
                f"{_examples(labels)}. Spell the labels alike in both."
            )
    return warnings


def _examples(labels: set[str]) -> str:
    return quoted_names(sorted(labels)[:_MAX_SHOWN])
