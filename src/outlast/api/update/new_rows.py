"""The job of an update: the old run's job with the new rows, and a split that keeps its held-out rows held out."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.readers.sources import find_files
from outlast.data.sampling.prompt_groups import NO_KEYS, PromptGroups, group_prompts, held_out_keys
from outlast.data.sampling.split import Ancestry, from_gaps
from outlast.data.sampling.training_data import TrainingData, load_data, prepare_data
from outlast.data.tokenize.loaded_source import as_examples, row_lengths
from outlast.errors import InputError
from outlast.job.resolved import DataSpec, ModelJob
from outlast.job.settings.evals import GenerateEval
from outlast.job.settings.job import Job
from outlast.job.settings.training import Source, Split
from outlast.migration.recorded_values import ancestors_from, with_recorded_values
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.runs.views.reader import RunReader
from outlast.text import counted
from outlast.training.objectives import data_spec
from outlast.training.planning.capacity import default_window

Note = Callable[[str], None]

# A few rows go when their prompts are corrected. If more are gone, the file was most likely overwritten.
_MOST_LOST_SHARE = 0.1


def job_with_new_rows(old: RunReader, given: Job, paths: list[str], note: Note) -> Job:
    """Return the job that trains on the old run's rows and on those at `paths`, with its `data.split` chosen.

    `given` is the old run's job with the user's overrides. Raises InputError if no row is new, or old rows are gone.
    """
    state = old.read_state()
    recorded = with_recorded_values(Job.model_validate(state.job), state)
    old_splits = recorded.data.split or []
    job = _with_sources(ModelJob.of(with_recorded_values(given, state)), paths).changed(data={"split": None})
    tokenizer = load_tokenizer(job.model_spec)
    longest_row = _longest_row(job, tokenizer)
    # A length that the user chose stays. The default was chosen for the old rows, and would leave longer ones out.
    seq_len = data_spec(job).seq_len
    is_outgrown = default_window(job) <= seq_len < longest_row and seq_len == recorded.data.seq_len
    if is_outgrown:
        job = job.changed(data={"seq_len": longest_row, "window": job.data.window or seq_len})

    sources = _grouped_sources(data_spec(job), tokenizer)
    ancestors = ancestors_from(old)
    ancestry = ancestors([prompts.source for prompts in sources])
    ancestors.require_known()
    old_count = len(given.data.train)
    ancestry = _keeping_held_out_rows(ancestry, sources[:old_count], old_splits)
    job = _without_replaced_sources(job, sources, old_count, note)
    data = load_data(data_spec(job), tokenizer, ancestry=lambda _: ancestry)

    if all(state.content.get(key) == value for key, value in data.content.items() if key.startswith("data.")):
        raise InputError(f"The files of {old.path} are as they were. Name a file of new rows, or add rows to those.")
    _require_same_text(old, old_splits, data)
    if given.data.train == recorded.data.train:
        _require_old_rows(old, data, ancestry, note)
    note(_counts_sentence(old, data, ancestry))
    job = _with_room_for_answers(job, data).changed(data={"split": data.splits})
    return job.changed(data={"seq_len": None}) if is_outgrown else job


def _with_sources(job: ModelJob, paths: list[str]) -> ModelJob:
    """Return the job with a source for each path whose files it does not read yet, read as its last source is."""
    sources = list(job.data.train)
    for path in paths:
        known = {file.name for source in sources for file in find_files(source.path, "data.train")[0]}
        if known.issuperset(file.name for file in find_files(path, None)[0]):
            continue
        if sources[-1].weight:
            raise InputError(
                f"The run's sources have weights, and {path} has none. Add its rows to one of those sources, or "
                "override data.train with every source and its weight."
            )
        sources.append(sources[-1].model_copy(update={"path": path}))
    return job.changed(data={"train": sources})


def _longest_row(job: ModelJob, tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the tokens in the longest training conversation, or 0 for running text."""
    spec = data_spec(job)
    train, _, _ = prepare_data(spec, tokenizer)
    return max((int(row_lengths(source, spec.pairs).max()) for source in train if source.kind != "text"), default=0)


def _grouped_sources(spec: DataSpec, tokenizer: PreTrainedTokenizerBase) -> list[PromptGroups]:
    train, _, _ = prepare_data(spec, tokenizer)
    return group_prompts([as_examples(source, spec, tokenizer) for source in train])


def _keeping_held_out_rows(ancestry: Ancestry, old_sources: list[PromptGroups], old_splits: list[Split]) -> Ancestry:
    """Return the old run's ancestry, such that all of its held-out rows are held out again.

    If the run stored no hashes of those rows, they are taken by their numbers, which appending does not change.
    """
    if not len(ancestry.validated):
        pairs = zip(old_sources, old_splits, strict=False)
        by_number = [held_out_keys(prompts, from_gaps(split.scored)) for prompts, split in pairs]
        ancestry = replace(ancestry, validated=np.concatenate([NO_KEYS, *by_number]))
    return replace(ancestry, keeps_held_out=True)


def _without_replaced_sources(job: ModelJob, sources: list[PromptGroups], old_count: int, note: Note) -> ModelJob:
    """Return the job without each of its first `old_count` sources whose every prompt the new sources have too.

    A new file is often the old table with more rows. Reading both would count the old rows twice, in the scores too.
    """
    new_prompts = np.concatenate([np.empty(0, np.uint64), *(new.keys["prompt"] for new in sources[old_count:])])
    kept: list[Source] = []
    for settings, prompts in zip(job.data.train[:old_count], sources, strict=False):
        name = prompts.source.name
        is_repeated = np.isin(prompts.keys["prompt"], new_prompts)
        if is_repeated.all() and prompts.has_conversations:
            note(f"The new rows have every prompt of {name}, so they take its place.")
            continue
        kept.append(settings)
        if is_repeated.any():
            count = counted(int(is_repeated.sum()), "row")
            note(f"The new rows repeat the prompts of {count} of {name}, and both count. To correct a row, edit it.")
    return job.changed(data={"train": kept + job.data.train[old_count:]})


def _require_same_text(old: RunReader, old_splits: list[Split], data: TrainingData) -> None:
    """Raise InputError if running text has changed of which windows were held out, since only numbers name those."""
    contents = {split.content for split in data.splits}
    if any(split.window and split.withheld and split.content not in contents for split in old_splits):
        raise InputError(
            f"The running text of {old.path} has changed, so its held-out windows cannot be found again. Put the text "
            "back as it was, and give the new text as a file of its own."
        )


def _require_old_rows(old: RunReader, data: TrainingData, ancestry: Ancestry, note: Note) -> None:
    """Raise InputError if the files have lost many of the examples that the old run trained on, and note a few."""
    old_count = old.read_state().facts["examples"]
    sources = group_prompts(data.sources)
    lost = old_count - sum(_count_examples_among(prompts, ancestry.keys) for prompts in sources)
    if lost <= 0:
        return
    cause = f"The files no longer have {lost:,} of the {counted(old_count, 'example')} that {old.path} trained on"
    if lost > _MOST_LOST_SHARE * old_count:
        raise InputError(
            f"{cause}, and the new model would not learn those. Put them back, and give the new rows as a file of "
            "their own. To do without them, override data.train with other files."
        )
    note(f"{cause}, or have them in other words.")


def _count_examples_among(prompts: PromptGroups, keys: np.ndarray) -> int:
    """Return how many examples of a source have one of the stored `keys`. Every window of running text counts."""
    examples = prompts.source.all_examples
    if not prompts.has_conversations:
        return len(examples)
    return int(np.isin(examples.row_ids(), prompts.rows[prompts.is_among(keys)]).sum())  # type: ignore[union-attr]


def _counts_sentence(old: RunReader, data: TrainingData, ancestry: Ancestry) -> str:
    """Return a sentence that says how many examples each part has, and how many held-out rows are the old run's."""
    old_examples = old.read_state().facts["examples"]
    sentence = f"Training again on {counted(len(data.train), 'example')}, where there were {old_examples:,}."
    parts = []
    sources = group_prompts(data.sources)
    for name, field, old_keys in (("validation", "scored", ancestry.validated), ("test", "tested", ancestry.tested)):
        rows = 0
        old_rows = 0
        for prompts, split in zip(sources, data.splits, strict=False):
            is_held_out = np.isin(prompts.rows, from_gaps(getattr(split, field))) & prompts.has_conversations
            rows += int(is_held_out.sum())
            old_rows += int((is_held_out & prompts.is_among(old_keys)).sum())
        if rows:
            parts.append(f"{old_rows:,} old and {rows - old_rows:,} new {name} rows")
    return f"{sentence} Held out: {', '.join(parts)}." if parts else sentence


def _with_room_for_answers(job: ModelJob, data: TrainingData) -> ModelJob:
    """Return the job with each eval's `max_new_tokens` raised to the longest answer, since a new one may be longer."""
    records = [source.prepared.records for source in data.sources if source.kind != "text"]
    longest = max((int((each["length"] - each["prompt"]).max()) for each in records), default=0)
    evals = dict(job.evals)
    for name, spec in evals.items():
        if not isinstance(spec, GenerateEval) or spec.has_own_rows or not spec.max_new_tokens:
            continue
        if spec.schema or (spec.match not in (None, "none") and not spec.rewards):
            evals[name] = spec.model_copy(update={"max_new_tokens": max(spec.max_new_tokens, longest)})
    return job.model_copy(update={"evals": evals})
