"""Refusing a folder or glob of training files that also holds a dataset's test or validation split."""

import os
import re
from pathlib import PurePath

from outlast.data.formats.source import Source
from outlast.data.readers.files import FILE_FORMATS
from outlast.errors import InputError

_TRAINING_WORDS = frozenset({"train", "training"})
_HELD_OUT_WORDS = frozenset({"test", "val", "valid", "validation", "dev", "eval", "heldout", "holdout"})


def require_no_held_out_split(source: Source) -> None:
    """Raise `InputError` if some of a training source's files are named as a held-out split, such as `test.jsonl`.

    A source of one file, or of held-out files alone, is accepted, since the user must have chosen it on purpose.
    """
    names = [file.name for file in source.files if file.ending in FILE_FORMATS]
    if len(names) < 2:
        return
    shared_folder = os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071 (URLs are among them)
    words = {name: _words_in(name.removeprefix(shared_folder)) for name in names}
    other_than_training = [name for name in names if not _TRAINING_WORDS & words[name]]
    if len(other_than_training) < len(names):
        held_out = [name for name in other_than_training if _HELD_OUT_WORDS & words[name]]
    else:
        # Without a file named train, such a word may be about anything, as in `blood_test_notes.txt`.
        held_out = [name for name in names if _is_named_only_as_split(name)]
    if 0 < len(held_out) < len(names):
        raise InputError(
            f"{source.path} holds {held_out[0]}, which by its name is to be held out, and would be trained on. Name "
            "only the training files, by a path or a glob, and give that one to data.validation or data.test. To train "
            "on it, list it in data.train as a path of its own.",
            source.key,
        )


def _words_in(path: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("held[-_ ]out", "heldout", path.lower())))


def _is_named_only_as_split(path: str) -> bool:
    """Return whether a file's name, without endings and shard numbers, is nothing but that of a held-out split."""
    words = _words_in(PurePath(path).name.partition(".")[0]) - {"of"}
    return bool(words) and words <= _HELD_OUT_WORDS
