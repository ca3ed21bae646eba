"""`outlast predict`: a file's rows with a model's answer to each, written as they come."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from outlast.cache import digest, replace_file
from outlast.cli.run_models import Speaker
from outlast.data.prompts import Prompt, rows_to_answer
from outlast.data.readers.progress import Progress
from outlast.data.readers.sources import find_files
from outlast.data.turns import as_text
from outlast.errors import InputError, OutlastError
from outlast.models.chat_template import ChatTemplate
from outlast.models.generation import context_limit, generate
from outlast.models.replies import PROMPT_END, replies_of
from outlast.runs.spreadsheets import write_csv
from outlast.text import counted
from outlast.training.objectives import data_spec

_ROWS_AT_ONCE = 64
_NOTES = {
    "cut": "{} had the answer cut at --max-new-tokens.",
    "trimmed": "{} lost the start of the prompt, to leave room for the answer.",
    "bad": "{} could not be read, and got no answer.",
}
Rows = list[tuple[dict[str, Any], Prompt | None]]


def predict(speaker: Speaker, file: str, out: Path, column: str, max_new_tokens: int) -> int:
    """Returns the number of rows. While `out` is not whole, a file beside it says how much of it stands."""

    def rows() -> Iterator[tuple[dict[str, Any], Prompt | None]]:
        return rows_to_answer(file, data_spec(speaker.job), speaker.tokenizer, "FILE")

    names, count = dict[str, None](), 0
    for row, _ in rows():
        names, count = names | dict.fromkeys(row), count + 1
    if not count:
        raise InputError(f"{file} has no rows.")
    if column in names:
        raise InputError(f"{file} already has a column {column}. Name another for the answers with --column.")
    content = [each.checked.content.hash for each in find_files(file, "FILE", True)[0]]
    key, marker = digest([speaker.identity, content, column, max_new_tokens]), out.with_name(f"{out.name}.unfinished")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock := out.with_name(f".{out.name}.lock"), timeout=0):
            try:
                done = _done_so_far(out, marker, key)
                answerer, progress = _Answerer(speaker, max_new_tokens), Progress("Answering", count - done["rows"])
                notes, rest, first = Counter(done["notes"]), islice(rows(), done["rows"], None), done["rows"]
                replace_file(marker, json.dumps(done).encode())
                with out.open("a", encoding="utf-8", errors="backslashreplace", newline="") as written:
                    written.truncate(done["bytes"])
                    while chunk := list(islice(rest, _ROWS_AT_ONCE)):
                        answered = [row | {column: said} for row, said in answerer.answer(chunk, notes)]
                        _write(written, answered, [*names, column], is_first=not done["rows"])
                        done |= {"rows": done["rows"] + len(chunk), "bytes": out.stat().st_size, "notes": notes}
                        replace_file(marker, json.dumps(done).encode())
                        progress.update(done["rows"] - first, f"{done['rows']:,} of {count:,} rows")
                marker.unlink()
            finally:
                lock.unlink(missing_ok=True)
    except Timeout:
        raise InputError(f"Another outlast predict is writing {out}. Wait for it.") from None
    except OSError as error:
        raise OutlastError(f"{out} was not finished: {error}. Repeat the command to continue.") from None
    progress.finish(counted(count - first, "row"))
    for note, rows_noted in (+notes).items():
        print(_NOTES[note].format(counted(rows_noted, "row")), file=sys.stderr)
    return count


def _done_so_far(out: Path, marker: Path, key: str) -> dict[str, Any]:
    if not (out.exists() and out.stat().st_size):
        return {"key": key, "rows": 0, "bytes": 0, "notes": {}}
    if not marker.exists():
        raise InputError(f"{out} exists, and nothing is overwritten. Name a new file with --to.")
    done = dict(json.loads(marker.read_bytes()))
    if done["key"] != key or out.stat().st_size < done["bytes"]:
        cause = f"{out} was begun with another model, file or settings, or has been changed."
        raise InputError(f"{cause} Repeat that command, or remove the file.")
    print(f"Continuing after row {done['rows']:,}.", file=sys.stderr)
    return done


class _Answerer:
    def __init__(self, speaker: Speaker, max_new_tokens: int) -> None:
        self._model, self._tokenizer, self._most = speaker.load(), speaker.tokenizer, max_new_tokens
        self._replies, limit = replies_of(ChatTemplate(self._tokenizer)), context_limit(self._model.config)
        self._room = limit - max_new_tokens
        if self._room < 1:
            raise InputError(f"The model has {limit:,} positions. Lower --max-new-tokens.")

    def answer(self, rows: Rows, notes: Counter[str]) -> Iterator[tuple[dict[str, Any], str | None]]:
        prompts = [prompt.tokens[-self._room :] for _, prompt in rows if prompt]
        outputs = iter(generate(self._model, self._tokenizer, prompts, {"max_new_tokens": self._most}))
        for row, prompt in rows:
            if not prompt:
                notes["bad"] += 1
                yield row, None
                continue
            output = next(outputs)
            notes.update(cut=not output.finished, trimmed=len(prompt.tokens) > self._room)
            yield row, self._replies.split(self._tokenizer.decode(prompt.tokens[-PROMPT_END:]), output.marked)[1]


def _write(file: TextIO, rows: list[dict[str, Any]], names: list[str], is_first: bool) -> None:
    if file.name.lower().endswith(".csv"):
        write_csv(names if is_first else None, ([_cell(row.get(name)) for name in names] for row in rows), file)
    else:
        file.writelines(f"{_json(row)}\n" for row in rows)
    file.flush()
    os.fsync(file.fileno())


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _cell(value: Any) -> str:
    return _json(value) if isinstance(value, list | dict | bytes) else as_text(value, "")
