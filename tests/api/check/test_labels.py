"""The warning that validation rows have none of the training labels."""

import pytest

from outlast.api.check.labels import label_warnings
from outlast.job.loader import read_job
from outlast.job.resolved import ModelJob


def rows_with(answers):
    return [{"prompt": f"Row {number}", "completion": answer} for number, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("train", "validation", "is_warned"),
    [("abababab", [0, 1], True), ("abababab", ["a", "c"], False), ("abcdefgh", "xy", False)],
    ids=["numbers for names", "one label is shared", "free text"],
)
def test_validation_labels_that_training_never_has_are_warned_of(train, validation, is_warned):
    data = {"train": rows_with(train), "validation": rows_with(validation)}
    job = ModelJob.of(read_job({"model": {"pretrained": "a/b"}, "data": data}))
    warning = "data.validation: none of its answers, such as '0', '1', is a training label, such as 'a', 'b'."
    found = label_warnings(job.data_spec(pairs=False))
    assert found == ([f"{warning} Spell the labels alike in both."] if is_warned else [])
