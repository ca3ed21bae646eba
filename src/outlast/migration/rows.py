"""The rows that a run of an earlier release held out and trained on.

Those releases recorded no split. They spread the held-out rows evenly over the rows that they could use, so the split
is worked out again here, and believed only if it leaves as many examples to train on as the run recorded.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, permutations
from pathlib import Path

import numpy as np

from outlast.data.formats.interpret import LeftOut
from outlast.data.readers.rows import BadRow
from outlast.data.sampling.prompt_groups import Prompts, group_prompts, trained_keys
from outlast.data.sampling.split import (
    Ancestry,
    ancestry_from,
    counts_to_hold_out,
    from_gaps,
    shared_out,
    split_of,
    splits_of_share,
    spread_over,
    to_gaps,
    unseen_in,
)
from outlast.data.tokenize.examples import Conversations, row_id
from outlast.data.tokenize.source import Loaded, as_examples
from outlast.data.training_data import prepare_data
from outlast.errors import InputError
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.job.settings.training import Split
from outlast.migration.columns import with_unread_columns_ignored
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.runs.journal.state import RunState
from outlast.storage.cache import digest
from outlast.training.objectives import data_spec

_NONE = np.empty(0, np.int64)
_LEAST_PAIR_PROMPT = 8


@dataclass(frozen=True)
class _Usable:
    """The rows or windows of a source that the release could use."""

    numbers: np.ndarray
    examples: np.ndarray
    """How many examples each gave."""


def load_sources(job: ModelJob) -> tuple[ModelJob, list[Loaded], list[Loaded]]:
    """The job as it can be read today, the sources of its `data.train`, and its validation files."""
    try:
        return job, *_loaded(job)
    except InputError:
        job = with_unread_columns_ignored(job)
        return job, *_loaded(job)


def _loaded(job: ModelJob) -> tuple[list[Loaded], list[Loaded]]:
    spec = data_spec(job)
    tokenizer = load_tokenizer(job.model_spec)
    train, files = prepare_data(spec, tokenizer)
    return [as_examples(each, spec, tokenizer) for each in train], [as_examples(it, spec, tokenizer) for it in files]


def released_splits(
    job: ModelJob, state: RunState, train: list[Loaded], files: list[Loaded], before: Ancestry
) -> list[Split]:
    """The run's own split. Held-out rows whose prompts were trained on stay out of training, and are not scored."""
    prompts = group_prompts(train + files)
    if files:
        splits = [split_of(source, _NONE, _NONE) for source in train]
        for each in prompts[len(train) :]:
            splits.append(split_of(each.source, _NONE, unseen_in(each, np.zeros(len(each.rows), bool))))
    else:
        share = None if isinstance(job.data.validation, list) else job.data.validation
        splits = splits_of_share(prompts, [(numbers, 0) for numbers in _withheld(train, share, state)], share)
    trained = np.union1d(before.keys, ancestry_from(prompts[: len(train)], splits).keys)
    return [_without_seen(each, split, trained) for each, split in zip(prompts, splits, strict=True)]


def _without_seen(prompts: Prompts, split: Split, trained: np.ndarray) -> Split:
    if not isinstance(prompts.source.whole, Conversations):
        return split
    scored = np.intersect1d(from_gaps(split.scored), unseen_in(prompts, prompts.is_among(trained)))
    return split.model_copy(update={"scored": to_gaps(scored)})


def _withheld(sources: list[Loaded], share: float | None, state: RunState) -> list[np.ndarray]:
    """For each source. Nothing, if the rows cannot be found again: one that was trained on must not be held out."""
    assert state.unmigrated
    rules = state.unmigrated["data"]
    for usable in zip(*(_readings(source, rules) for source in sources), strict=True) if share != 0 else ():
        sizes = [len(each.numbers) for each in usable]
        counts = (shared_out if rules == 1 else counts_to_hold_out)(sizes, share)
        held = list(map(spread_over, sizes, counts))
        examples = sum(int(np.delete(each.examples, at).sum()) for each, at in zip(usable, held, strict=True))
        if examples == state.facts["examples"]:
            return [each.numbers[at] for each, at in zip(usable, held, strict=True)]
    return [_NONE] * len(sources)


def _readings(source: Loaded, rules: int) -> Iterator[_Usable]:
    """What the release may have used: also the rows that are now left out, also some of them, or today's rows alone."""
    whole = source.whole
    if not isinstance(whole, Conversations):
        yield from [_Usable(np.arange(len(whole)), np.ones(len(whole), np.int64))] * 3
        return
    ids = row_id(whole.records["file"], whole.records["number"])
    numbers, examples = np.unique(ids[_had_an_answer_left(whole)], return_counts=True)
    examples = examples if rules >= 3 else np.ones_like(examples)
    readable, unwanted = [], []
    for entry in source.prepared.source.entries():
        if isinstance(entry.meaning, LeftOut) or not isinstance(entry.meaning, BadRow):
            readable.append(row_id(entry.place.file, entry.place.number))
            unwanted.append(isinstance(entry.meaning, LeftOut))
    everything = np.array(readable, np.int64)
    for further in (everything, everything[unwanted], _NONE):
        further = np.setdiff1d(further, ids)
        places = np.searchsorted(numbers, further)
        yield _Usable(np.insert(numbers, places, further), np.insert(examples, places, 1))


def _had_an_answer_left(rows: Conversations) -> np.ndarray:
    """For each record. The releases cut a conversation anywhere after the first token of its first reply."""
    length, prompt = rows.records["length"], rows.records["prompt"]
    if not rows.pairs:
        return (length <= rows.seq_len) | (prompt < rows.seq_len)
    excess = np.maximum(length, rows.records["second"]) - rows.seq_len
    return (excess <= 0) | (excess <= prompt - 1 - _LEAST_PAIR_PROMPT)


def released_ancestry(state: RunState, ours: list[Loaded], before: Ancestry) -> Ancestry | None:
    """What the run trained on, for a job with the sources `ours`. None if its files are no longer there to tell."""
    job = ModelJob.of(Job.model_validate(state.job))
    if not state.facts.get("converses", True) and all(source.kind != "text" for source in ours):
        return before  # Running text has no prompts, and a corpus would take long to read.
    if job.data.chat_template not in (None, "none") and not Path(str(job.data.chat_template)).is_file():
        job = job.changed(data={"chat_template": None})  # Prompts are told apart without it.
    for paths in _places(job, state, ours):
        moved = [source.model_copy(update={"path": path}) for source, path in zip(job.data.train, paths, strict=True)]
        share = 0.0 if isinstance(job.data.validation, list) else job.data.validation
        found = job.changed(data={"train": moved, "validation": share})
        try:
            found, train, _ = load_sources(found)
        except InputError:
            continue
        if digest([source.prepared.content for source in train]) == state.content["data.train"]:
            own = ancestry_from(group_prompts(train), released_splits(found, state, train, [], before))
            return Ancestry(np.union1d(before.keys, own.keys), own.splits)
    # A file that has been edited since may hold any of the rows that it held then.
    paths = [source.path for source in job.data.train]
    edited = [each for each in group_prompts(ours) if each.source.prepared.source.path in paths]
    if not edited:
        return None
    return Ancestry(np.unique(np.concatenate([before.keys, *(trained_keys(each, _NONE) for each in edited)])))


def _places(job: ModelJob, state: RunState, ours: list[Loaded]) -> Iterator[list[str]]:
    """Where the run's sources may be now: among ours, or where they were."""
    for chosen in islice(permutations(ours, len(job.data.train)), 10_000):
        if digest([source.prepared.content for source in chosen]) == state.content["data.train"]:
            yield [source.prepared.source.path for source in chosen]
            break
    yield [source.path for source in job.data.train]
