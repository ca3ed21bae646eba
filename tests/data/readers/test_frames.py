"""Rows that a job is given as a Python object, which messages name by their setting and their position."""

import pytest

from outlast.errors import InputError

GOOD = {"prompt": "café", "completion": "a"}
BAD = {"prompt": "q", "completion": ""}


def test_a_frame_is_read_as_utf_8_whatever_the_jobs_files_are(load, shown):
    assert shown(load([GOOD], encoding="cp1252", chat_template="none").train) == ["café«a¶»"]


def test_a_bad_row_is_named_by_its_setting_and_its_position(load):
    with pytest.raises(InputError, match=r"^data\.train, position 2: completion is empty"):
        load([GOOD, GOOD, BAD])
    with pytest.raises(InputError, match=r"^data\.train\.1, position 0: completion is empty"):
        load([{"path": [GOOD]}, {"path": [BAD]}])
    with pytest.raises(InputError, match=r"^data\.validation, position 0: completion is empty"):
        load([GOOD], validation=[BAD])


def test_a_warning_names_the_setting_and_no_stored_path(load):
    (warning,) = load([GOOD, BAD], on_bad_row="skip").warnings
    assert warning == "data.train: skipped 1 bad row:\n  data.train, position 1: completion is empty"
