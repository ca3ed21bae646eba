"""The rows that a run of an earlier release held out and trained on.

Those releases recorded no split. They spread the held-out rows evenly over the rows that they could use, so the split
is worked out again here, and believed only if it leaves as many examples to train on as the run recorded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outlast.data.formats.row_errors import MarkedAsBad
from outlast.data.readers.rows import BadRow
from outlast.data.sampling.prompt_groups import PromptGroups, group_prompts, trained_keys
from outlast.data.sampling.split import (
    Ancestry,
    ancestry_from,
    counts_to_hold_out,
    from_gaps,
    make_share_splits,
    make_split,
    proportional_counts,
    spaced_indices,
    to_gaps,
    unseen_numbers,
)
from outlast.data.sampling.training_data import prepare_data
from outlast.data.tokenize.examples import ConversationExamples, row_id
from outlast.data.tokenize.loaded_source import LoadedSource, as_examples
from outlast.errors import InputError
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.job.settings.training import Split
from outlast.migration.columns import with_unread_columns_ignored
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.runs.journal.state import RunState
from outlast.storage.cache import hash_values
from outlast.training.objectives import data_spec

_NO_ROWS = np.empty(0, np.int64)
# The releases shortened a pair's prompt to no fewer tokens than this.
_MIN_PAIR_PROMPT_TOKENS = 8
_MAX_TRIED_ARRANGEMENTS = 10_000


class JobSources(NamedTuple):
    """A job as it can be read today, with its loaded sources."""

    job: ModelJob
    train: list[LoadedSource]
    validation: list[LoadedSource]
    """The files of `data.validation`. Empty if a share of the training rows is held out."""


@dataclass(frozen=True)
class _UsableRows:
    """The rows or windows of a source that the release could use."""

    numbers: np.ndarray
    examples: np.ndarray
    """How many examples each row or window gave."""


def load_sources(job: ModelJob) -> JobSources:
    """Load the sources of an earlier release's job, ignoring any columns that the release passed over."""
    try:
        return _load_sources(job)
    except InputError:
        return _load_sources(with_unread_columns_ignored(job))


def _load_sources(job: ModelJob) -> JobSources:
    spec = data_spec(job)
    tokenizer = load_tokenizer(job.model_spec)
    train, validation, _ = prepare_data(spec, tokenizer)
    return JobSources(
        job,
        [as_examples(prepared, spec, tokenizer) for prepared in train],
        [as_examples(prepared, spec, tokenizer) for prepared in validation],
    )


def released_splits(sources: JobSources, state: RunState, inherited: Ancestry) -> list[Split]:
    """Return the split that the run with `state` used, as today's `data.split`.

    Held-out rows whose prompts were trained on, by this run or by the earlier runs in `inherited`, stay out of
    training, and are not scored either.
    """
    job, train, validation = sources
    prompts = group_prompts(train + validation)
    if validation:
        splits = [make_split(source, _NO_ROWS, _NO_ROWS) for source in train]
        for file_prompts in prompts[len(train) :]:
            none_seen = np.zeros(len(file_prompts.rows), bool)
            splits.append(make_split(file_prompts.source, _NO_ROWS, unseen_numbers(file_prompts, none_seen)))
    else:
        share = None if isinstance(job.data.validation, list) else job.data.validation
        withheld = _withheld_rows(train, share, state)
        splits = make_share_splits(prompts, [(numbers, 0) for numbers in withheld], share)
    trained = np.union1d(inherited.keys, ancestry_from(prompts[: len(train)], splits).keys)
    return [
        _without_trained_prompts(source_prompts, split, trained)
        for source_prompts, split in zip(prompts, splits, strict=True)
    ]


def _without_trained_prompts(prompts: PromptGroups, split: Split, trained: np.ndarray) -> Split:
    """Return `split` so that it scores no row whose prompt has one of the hashes in `trained`."""
    if not isinstance(prompts.source.all_examples, ConversationExamples):
        return split
    scored = np.intersect1d(from_gaps(split.scored), unseen_numbers(prompts, prompts.is_among(trained)))
    return split.model_copy(update={"scored": to_gaps(scored)})


def _withheld_rows(sources: list[LoadedSource], share: float | None, state: RunState) -> list[np.ndarray]:
    """Return, for each source, the numbers of the rows that the release held out.

    Each guess at the usable rows is tried, until one leaves as many examples as the run recorded. If none does, no
    row is returned, because a row that was trained on must never be held out.
    """
    assert state.unmigrated
    nothing_withheld = [_NO_ROWS] * len(sources)
    if share == 0:
        return nothing_withheld
    rules = state.unmigrated["data"]
    count_held_out = proportional_counts if rules == 1 else counts_to_hold_out
    for guess in zip(*(_guess_usable_rows(source, rules) for source in sources), strict=True):
        sizes = [len(usable.numbers) for usable in guess]
        withheld = []
        trained_examples = 0
        for usable, count in zip(guess, count_held_out(sizes, share), strict=True):
            places = spaced_indices(len(usable.numbers), count)
            withheld.append(usable.numbers[places])
            trained_examples += int(np.delete(usable.examples, places).sum())
        if trained_examples == state.facts["examples"]:
            return withheld
    return nothing_withheld


def _guess_usable_rows(source: LoadedSource, rules: int) -> Iterator[_UsableRows]:
    """Yield three guesses at the rows of `source` that a release with that version of the data rules could use.

    All have today's rows. The first adds every other readable row, the second only those that today's rules leave out
    on purpose, and the third none.
    """
    whole = source.all_examples
    if not isinstance(whole, ConversationExamples):
        every_window = _UsableRows(np.arange(len(whole)), np.ones(len(whole), np.int64))
        yield from [every_window] * 3
        return
    todays_ids = row_id(whole.records["file"], whole.records["number"])
    numbers, examples = np.unique(todays_ids[_had_an_answer_left(whole)], return_counts=True)
    if rules < 3:  # A row never gave more than one example.
        examples = np.ones_like(examples)
    readable = []
    left_out = []
    for entry in source.prepared.source.entries():
        entry_id = row_id(entry.place.file, entry.place.number)
        if isinstance(entry.parsed, MarkedAsBad):
            left_out.append(entry_id)
        if isinstance(entry.parsed, MarkedAsBad) or not isinstance(entry.parsed, BadRow):
            readable.append(entry_id)
    for candidates in (readable, left_out, []):
        added = np.setdiff1d(np.array(candidates, np.int64), todays_ids)
        places = np.searchsorted(numbers, added)
        yield _UsableRows(np.insert(numbers, places, added), np.insert(examples, places, 1))


def _had_an_answer_left(rows: ConversationExamples) -> np.ndarray:
    """Return, for each record, whether the releases could shorten it to `seq_len` and still have an answer to learn.

    They cut a conversation anywhere after the first token of its first reply, and took a pair's excess from its prompt.
    """
    length = rows.records["length"]
    prompt_length = rows.records["prompt"]
    if not rows.pairs:
        return (length <= rows.seq_len) | (prompt_length < rows.seq_len)
    excess = np.maximum(length, rows.records["second"]) - rows.seq_len
    return (excess <= 0) | (excess <= prompt_length - 1 - _MIN_PAIR_PROMPT_TOKENS)


def released_ancestry(state: RunState, new_sources: list[LoadedSource], inherited: Ancestry) -> Ancestry | None:
    """Return what the run with `state` trained on, added to what the runs before it did, which is `inherited`.

    `new_sources` are those of the job that starts from this run; the run's files may now be among them. The result is
    None if the files cannot be found.
    """
    job = ModelJob.of(Job.model_validate(state.job))
    if not state.facts.get("converses", True) and all(source.kind != "text" for source in new_sources):
        return inherited  # Running text has no prompts, and a corpus would take long to read.
    if job.data.chat_template not in (None, "none") and not Path(str(job.data.chat_template)).is_file():
        job = job.changed(data={"chat_template": None})  # Prompts are told apart without it.
    for paths in _possible_paths(job, state, new_sources):
        try:
            sources = load_sources(_with_training_paths(job, paths))
        except InputError:
            continue
        if _are_files_of_run(sources.train, state):
            trained = ancestry_from(group_prompts(sources.train), released_splits(sources, state, inherited))
            return Ancestry(np.union1d(inherited.keys, trained.keys), trained.splits)
    return _ancestry_of_edited_files(job, new_sources, inherited)


def _possible_paths(job: ModelJob, state: RunState, new_sources: list[LoadedSource]) -> Iterator[list[str]]:
    """Yield lists of paths at which the run's sources may be now: among `new_sources`, or where they were."""
    for chosen in islice(permutations(new_sources, len(job.data.train)), _MAX_TRIED_ARRANGEMENTS):
        if _are_files_of_run(chosen, state):
            yield [source.prepared.source.path for source in chosen]
            break
    yield [source.path for source in job.data.train]


def _with_training_paths(job: ModelJob, paths: list[str]) -> ModelJob:
    """Return `job` with its training sources at `paths`, and without any validation files, which may be gone."""
    train = [source.model_copy(update={"path": path}) for source, path in zip(job.data.train, paths, strict=True)]
    share = 0.0 if isinstance(job.data.validation, list) else job.data.validation
    return job.changed(data={"train": train, "validation": share})


def _are_files_of_run(sources: Sequence[LoadedSource], state: RunState) -> bool:
    """Return whether `sources`, in this order, have the content that the run with `state` trained on."""
    return hash_values([source.prepared.content for source in sources]) == state.content["data.train"]


def _ancestry_of_edited_files(job: ModelJob, new_sources: list[LoadedSource], inherited: Ancestry) -> Ancestry | None:
    """Take every prompt to be trained on in those `new_sources` that have a path of `job`. None if there is none.

    A file that has been edited since may still hold any of the rows that it held then.
    """
    paths = [source.path for source in job.data.train]
    edited = [prompts for prompts in group_prompts(new_sources) if prompts.source.prepared.source.path in paths]
    if not edited:
        return None
    keys = [inherited.keys, *(trained_keys(prompts, _NO_ROWS) for prompts in edited)]
    return Ancestry(np.unique(np.concatenate(keys)))
