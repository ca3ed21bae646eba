"""Reading the files that an eval stored beside its score: the scored rows, and the details that are no metric."""

import json
from collections.abc import Sequence

from outlast.runs import layout
from outlast.runs.journal.state import Result
from outlast.storage.hashed_files import read_checked
from outlast.storage.records import Json
from outlast.storage.store import Store


def read_rows(store: Store, result: Result) -> list[Json]:
    """Return what the model did on each row of an eval's result. An eval of the user's own has no rows."""
    if "rows" not in result.score:
        return []
    data = read_checked(store, layout.rows(result.path, result.work.name), result.score["rows"]["hash"])
    return [json.loads(line) for line in data.splitlines()]


def read_details(store: Store, result: Result) -> Json:
    """Return the details of an eval's result, which are empty if the eval gave none."""
    if "details" not in result.score:
        return {}
    data = read_checked(store, layout.details(result.path, result.work.name), result.score["details"]["hash"])
    return dict(json.loads(data))


def prompt_of_each_question(rows: Sequence[Json]) -> list[str]:
    """Return for each question among an eval's rows the number of the first question that has its prompt.

    A question is one row, or the rows of its sampled answers, whose ids are `0/0`, `0/1` and so on.
    """
    repeated_by_question = {row["id"].partition("/")[0]: row.get("repeats") for row in rows}
    return [repeated or question for question, repeated in repeated_by_question.items()]
