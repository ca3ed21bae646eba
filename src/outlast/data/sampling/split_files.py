"""Refusing a folder or glob of training files that also holds a dataset's test or validation split."""

import os
import re
from pathlib import PurePath

from outlast.data.formats.stream import Source
from outlast.data.readers.files import CONTAINERS
from outlast.errors import InputError

_TRAINING = frozenset({"train", "training"})
_HELD_OUT = frozenset({"test", "val", "valid", "validation", "dev", "eval", "heldout", "holdout"})


def require_no_held_out_split(source: Source) -> None:
    """A path of one file, or of held-out files alone, was chosen on purpose."""
    names = [file.name for file in source.files if file.ending in CONTAINERS]
    if len(names) < 2:
        return
    shared = len(os.path.commonprefix(names).rpartition("/")[0])  # noqa: RUF071 (URLs are among them)
    words = {name: _words(name[shared:]) for name in names}
    has_training_split = any(_TRAINING & each for each in words.values())
    # Without a file named train, such a word may be about anything, as in `blood_test_notes.txt`.
    held = [
        name
        for name in names
        if not _TRAINING & words[name] and (_HELD_OUT & words[name] if has_training_split else _is_split(name))
    ]
    if 0 < len(held) < len(names):
        raise InputError(
            f"{source.path} holds {held[0]}, which by its name is to be held out, and would be trained on. Name only "
            "the training files, by a path or a glob, and give that one to data.validation. To train on it, list it "
            "in data.train as a path of its own.",
            source.key,
        )


def _words(path: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("held[-_ ]out", "heldout", path.lower())))


def _is_split(path: str) -> bool:
    """Whether its name, without endings and shard numbers, is only that of a held-out split."""
    words = _words(PurePath(path).name.partition(".")[0]) - {"of"}
    return bool(words) and words <= _HELD_OUT
