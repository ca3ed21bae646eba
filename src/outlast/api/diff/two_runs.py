"""Bringing two runs to the same rows: those that either has scored and neither has trained on."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from outlast.api.diff.sides import SharedEval, Side
from outlast.api.display import Display
from outlast.api.models.eval_rows import all_sources, column_settings
from outlast.api.models.run_models import RunModel, job_and_metadata, local_export_folder, model_at, trained_keys_of
from outlast.data.formats.conversation import Conversation
from outlast.data.formats.prompt_keys import PROMPT_KEYS, prompt_keys_of
from outlast.data.formats.source import Source
from outlast.data.readers.rows import BadRow, Row
from outlast.data.sampling.prompt_groups import are_among, groups_of
from outlast.data.sampling.training_data import source_at
from outlast.devices.hardware import default_device
from outlast.errors import InputError
from outlast.exports.exporter import score_export
from outlast.job.resolved import DataSpec, ModelJob
from outlast.job.settings.evals import Eval, GenerateEval, LossEval
from outlast.storage.records import Json
from outlast.system.scratch import temporary_folder
from outlast.text import counted
from outlast.training.objectives import data_spec
from outlast.training.validation import evaluator_of

Note = Callable[[str], None]
RowsBySide = list[list[Json]]
"""The scored rows of one eval for model A, and then for model B."""

_HASHES_OF_A_ROW = len(PROMPT_KEYS.names or ())
_FIELDS_OF_ORIGIN = ("id", "file", "line", "key")


@dataclass(frozen=True)
class FoundRow:
    """A scored row as its file has it now."""

    cells: Row
    conversations: tuple[Conversation, ...]
    keys: np.ndarray
    """The row's `PROMPT_KEYS`."""
    group: int


@dataclass(frozen=True)
class MissingRow:
    """A row that one model is yet to be scored on, and the other model's prediction for it."""

    found: FoundRow
    of_other: Json


def score_unseen_rows(
    sides: tuple[Side, Side], evals: Sequence[SharedEval], rows: dict[str, RowsBySide], note: Note, display: Display
) -> None:
    """Change each eval's `rows` in place: drop those that a run trained on, and add those that a model lacks."""
    trained = [trained_keys_of(side.run) for side in sides]
    for index, side in enumerate(sides):
        if trained[index] is None:
            note(f"Nothing says which rows {side.run.path} trained on, so only rows that it has scored itself count.")
        else:
            _add_missing_keys(side, index, evals, rows, display)
    missing: list[dict[SharedEval, list[MissingRow]]] = [{}, {}]
    for shared in evals:
        by_side = [[row for row in stored if row.get("key")] for stored in rows[shared.name]]
        found: dict[str, FoundRow] = {}
        for side, name, stored in zip(sides, shared.names, by_side, strict=True):
            found |= _find_in_files(side, name, stored, note) if name else {}
        keys = {row["key"] for stored in by_side for row in stored}
        seen = {key for known in trained if known is not None for key in _keys_among(keys, found, known)}
        if seen:
            note(f"{shared.name}: leaving out {counted(len(seen), 'row')} that a run has trained on.")
        dropped = seen | _outdated_keys(by_side, found)
        by_side = [[row for row in stored if row["key"] not in dropped] for stored in by_side]
        rows[shared.name] = by_side
        for index in (0, 1):
            # A model whose training rows are unknown can be trusted only on the rows that its own run chose.
            if trained[index] is not None and (lacking := _lacking(by_side[index], by_side[1 - index], found)):
                missing[index][shared] = lacking

    for index, side in enumerate(sides):
        if not missing[index]:
            continue
        count = len({row.of_other["key"] for lacking in missing[index].values() for row in lacking})
        display.note(f"Scoring {side.title} on {counted(count, 'row')} that only the other run has scored.")
        specs = {shared: _spec_of(sides, shared, index) for shared in missing[index]}
        try:
            for name, scored in _score(side, specs, missing[index]).items():
                rows[name][index] += scored
        except InputError as error:
            note(f"{side.title} could not be scored on the other run's rows, so those are left out: {error}")


def _add_missing_keys(
    side: Side, index: int, evals: Sequence[SharedEval], rows: dict[str, RowsBySide], display: Display
) -> None:
    """Score a model again on the evals whose stored rows have no keys to pair them by, as those of earlier releases."""
    stale = {
        shared.names[index]: shared for shared in evals if any(not row.get("key") for row in rows[shared.name][index])
    }
    if not stale:
        return
    display.note(f"Scoring {side.title} again, since an earlier release did not store which rows it scored.")
    with model_at(side.run, 0 if side.export else side.step) as model:
        specs = {shared.name: model.job.evals[str(name)] for name, shared in stale.items()}
        for name, scored in _predict(side, model, model.job, specs).items():
            rows[name][index] = scored


def _find_in_files(side: Side, eval_name: str, stored: list[Json], note: Note) -> dict[str, FoundRow]:
    """Return those of an eval's stored rows that the run's files still hold, by their keys."""
    wanted = {row["key"] for row in stored if row.get("line")}
    if not wanted or not side.run.settings["model"]:
        return {}
    all_keys: list[tuple[int, ...]] = []
    matches = []
    try:
        job = ModelJob.of(job_and_metadata(side.run)[0])
        for source in _sources_of(job, eval_name):
            for cells, conversations, keys in _keyed_rows(source):
                if f"{int(keys['row']):016x}" in wanted:
                    matches.append((len(all_keys), cells, conversations))
                all_keys.append(keys.item())
    except InputError as error:
        note(f"{side.run.path}: {error}")
    keys = np.array(all_keys, PROMPT_KEYS)
    groups = groups_of(keys)
    found = {
        f"{int(keys[index]['row']):016x}": FoundRow(cells, conversations, keys[index], int(groups[index]))
        for index, cells, conversations in matches
    }
    if gone := len(wanted - found.keys()):
        note(f"{eval_name}: the files of {side.run.path} no longer have {counted(gone, 'row')} that it scored.")
    return found


def _sources_of(job: ModelJob, eval_name: str) -> list[Source]:
    """Return the sources that an eval's rows come from."""
    data = data_spec(job)
    spec = job.evals[eval_name]
    assert isinstance(spec, LossEval | GenerateEval)
    paths = list(spec.data.values()) if isinstance(spec.data, dict) else spec.data
    if not paths:
        return all_sources(data)
    return [source_at(path, data, f"evals.{eval_name}.data") for path in paths]


def _keyed_rows(source: Source) -> Iterator[tuple[Row, tuple[Conversation, ...], np.ndarray]]:
    """Yield the cells, the conversations and the `PROMPT_KEYS` of each row of a source that has a prompt."""
    for entry in source.entries(need_answer=False, whole_documents=True):
        if entry.row is None or not isinstance(entry.parsed, tuple):
            continue
        first = entry.parsed[0]
        answered = first if first.is_answered else first.with_turns(first.prompt_turns, {"role": "assistant"})
        yield entry.row, entry.parsed, prompt_keys_of((answered,), entry.row, source.columns)


def _keys_among(keys: set[str], found: dict[str, FoundRow], trained: np.ndarray) -> set[str]:
    """Return the keys of the rows whose prompts are among `trained`. A row that is gone has only its own key."""
    ordered = sorted(keys)
    hashes = [found[key].keys.item() if key in found else (int(key, 16),) * _HASHES_OF_A_ROW for key in ordered]
    groups = [found[key].group if key in found else int(key, 16) for key in ordered]
    is_trained = are_among(np.array(hashes, PROMPT_KEYS), np.array(groups, np.uint64), trained)
    return {key for key, is_seen in zip(ordered, is_trained, strict=True) if is_seen}


def _outdated_keys(by_side: RowsBySide, found: dict[str, FoundRow]) -> set[str]:
    """Return the keys of A's rows whose prompts B has in other rows, as after an answer has been corrected."""
    keys_a, keys_b = ({row["key"] for row in stored if row["key"] in found} for stored in by_side)
    prompts_of_b = {int(found[key].keys["cells"]) for key in keys_b}
    return {key for key in keys_a - keys_b if int(found[key].keys["cells"]) in prompts_of_b}


def _lacking(own: list[Json], of_other: list[Json], found: dict[str, FoundRow]) -> list[MissingRow]:
    """Return the rows that only the other model has been scored on, each once."""
    own_keys = {row["key"] for row in own}
    by_key = {row["key"]: row for row in reversed(of_other) if row["key"] in found and row["key"] not in own_keys}
    return [MissingRow(found[key], row) for key, row in reversed(by_key.items())]


def _spec_of(sides: tuple[Side, Side], shared: SharedEval, index: int) -> LossEval | GenerateEval:
    """Return the settings by which a side scores more rows: its own eval's, or else the other run's."""
    name = shared.names[index]
    settings = sides[index].evals[name] if name else shared.spec
    return (LossEval if settings["type"] == "loss" else GenerateEval).model_validate(settings)


def _score(
    side: Side, specs: dict[SharedEval, LossEval | GenerateEval], missing: dict[SharedEval, list[MissingRow]]
) -> dict[str, list[Json]]:
    """Score a model on further rows, with prompts built as its own run builds them. Return each eval's predictions."""
    with ExitStack() as stack:
        folder = stack.enter_context(temporary_folder())
        # An export has its own weights, so only the job is needed, and step 0 gives that without any checkpoint.
        model = stack.enter_context(model_at(side.run, 0 if side.export else side.step))
        job = model.job.changed(data=column_settings(model.job.data))
        evals = {}
        for shared, spec in specs.items():
            file = folder / f"{shared.name}.jsonl"
            _write_rows(file, missing[shared], data_spec(job))
            evals[shared.name] = spec.model_copy(update={"data": [str(file)], "limit": None})
        scored = _predict(side, model, job, evals)
    return {shared.name: [_with_origin(row, rows) for row in scored[shared.name]] for shared, rows in missing.items()}


def _predict(side: Side, model: RunModel, job: ModelJob, evals: Mapping[str, Eval]) -> dict[str, list[Json]]:
    """Run some evals on a side's checkpoint or export, in place of its job's own. Return each one's predictions."""
    evaluator = evaluator_of(job.model_copy(update={"evals": evals}))
    with ExitStack() as stack:
        if side.export:
            files = local_export_folder(side.run, side.export, stack)
            results = score_export(evaluator, evals, job.exports[side.export], side.export, files, default_device())
        else:
            results = evaluator.score_weights(evals, model.weights, default_device())
    return {name: result.rows for name, result in results.items()}


def _with_origin(prediction: Json, rows: list[MissingRow]) -> Json:
    """Return a prediction with the place of the user's own row, in place of that of the row's temporary copy."""
    original = rows[prediction["line"] - 1].of_other
    return prediction | {field: original[field] for field in _FIELDS_OF_ORIGIN}


def _write_rows(file: Path, rows: list[MissingRow], data: DataSpec) -> None:
    """Write rows as JSON Lines, in a form that a run with the settings `data` can read."""
    source = source_at(str(file), data, "diff")
    source.ignore_verdicts = True
    lines = [json.dumps(_readable_cells(row, source), default=str) for row in rows]
    file.write_text("".join(f"{line}\n" for line in lines))


def _readable_cells(row: MissingRow, source: Source) -> Row:
    """Return a row's own cells if `source` reads a conversation in them, or else the turns that the other run read."""
    try:
        _, parsed = source.parse(row.found.cells, need_answer=False, whole_documents=True)
    except BadRow:
        parsed = ()
    conversations = row.found.conversations
    if isinstance(parsed, tuple) and [each.is_answered for each in parsed] == [
        each.is_answered for each in conversations
    ]:
        return row.found.cells
    if source.columns.formats or len(conversations) > 1:
        place = f"{row.of_other['file']}:{row.of_other['line']}"
        raise InputError(f"{place} lacks the columns that this run reads.")
    tools = {"tools": conversations[0].tools} if conversations[0].tools else {}
    return {"messages": conversations[0].messages, **tools}
