"""Turning what a run of an earlier release relied on into recorded values, when it is continued or exported."""

from transformers import PreTrainedTokenizerBase

from outlast.data.readers.files import PROSE
from outlast.data.sampling.ancestry import Ancestors, origin_of_run
from outlast.data.sampling.split import DEFAULT_MAX_HELD_OUT
from outlast.data.sampling.training_data import TrainingData
from outlast.data.tokenize.loaded_source import LoadedSource
from outlast.errors import InputError
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.migration.models import with_recorded_model
from outlast.migration.rows import load_sources, released_ancestry, released_splits
from outlast.runs.journal.messages import Migrated
from outlast.runs.journal.state import RunState
from outlast.runs.views.reader import RunReader
from outlast.storage.cache import hash_values
from outlast.storage.records import Json
from outlast.text import counted
from outlast.training.planning.plan import Plan

# The file endings that each release passed over in a folder, and that are read today.
_UNREAD_BY_SECOND_RELEASE = {".xlsx"}
_UNREAD_BY_FIRST_RELEASE = {*_UNREAD_BY_SECOND_RELEASE, *PROSE} - {".txt"}


def ancestors_from(run: RunReader | None) -> Ancestors:
    """Return the `Ancestors` of a job that starts from `run`. They can also read runs of earlier releases."""
    return Ancestors(run, released_ancestry)


def with_recorded_values(job: Job, state: RunState) -> Job:
    """Return `job` with the model settings and the held-out rows of the run with `state`.

    The rows are found in the files at `job`'s own paths, which may not be the paths that the run recorded.
    """
    job = with_recorded_model(job, state)
    if not (state.unmigrated and job.model and job.trains and state.job["data"]["train"]):
        return job
    try:
        sources = load_sources(ModelJob.of(job))
    except InputError:  # Whatever needs the rows will meet this error itself.
        return job
    if not _has_same_files(state, sources.train):  # Set-up refuses changed files.
        return job
    inherited = ancestors_from(origin_of_run(state))(sources.train + sources.validation)
    return job.changed(data={"split": released_splits(sources, state, inherited), "ignore": sources.job.data.ignore})


def migrated(state: RunState, plan: Plan) -> Migrated | None:
    """Return what a run of an earlier release began with, restated in the terms of today's `plan`, with warnings.

    The result is None for a run that needs no migration.
    """
    if not (state.unmigrated and plan.data):
        return None
    data_settings = state.job["data"] | {"ignore": plan.job.data.ignore}
    if plan.job.data.validation == 0 and any(split.share != 0 for split in plan.data.splits):
        data_settings["validation"] = 0.0  # No held-out row is left to score.

    facts = {name: plan.facts[name] for name in ("examples", "epoch_examples", "tokens", "sources")}
    facts["first_examples"] = state.facts["examples"]
    if "steps" in plan.facts and not state.parent:
        facts["steps"] = plan.facts["steps"]

    content = state.content | _rehashed_content(state, plan.data, plan.tokenizer)
    warnings = _training_row_warnings(state, plan.facts) + _held_out_row_warnings(state, plan.data)
    if plan.job.data.ignore:
        warnings.append(
            f"An earlier release began this run, and passed over the columns {', '.join(plan.job.data.ignore)}. They "
            "are still passed over, as data.ignore records. To have them read, start a new run."
        )
    return Migrated(state.job | {"data": data_settings}, content, facts, warnings)


def _rehashed_content(state: RunState, data: TrainingData, tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    """Return today's hashes of the inputs that have not changed, but of which more is read, and so hashed, today."""
    content = {}
    has_several_templates = isinstance(tokenizer.chat_template, dict)
    if has_several_templates and hash_values(tokenizer.get_chat_template()) == state.content["chat template"]:
        content["chat template"] = data.content["chat template"]
    if _has_same_files(state, data.sources):
        content["data.train"] = data.content["data.train"]
    return content


def _has_same_files(state: RunState, sources: list[LoadedSource]) -> bool:
    """Return whether `sources` have the files that the run trained on, beside any of kinds that it passed over."""
    unread_endings = (set[str](), _UNREAD_BY_SECOND_RELEASE, _UNREAD_BY_FIRST_RELEASE)
    return any(
        hash_values([_hash_without(source, endings) for source in sources]) == state.content["data.train"]
        for endings in unread_endings
    )


def _hash_without(source: LoadedSource, endings: set[str]) -> str:
    """Return the hash of a source's files but those with one of `endings`; or of all, if that would leave none."""
    files = source.prepared.source.files
    read = [file for file in files if file.ending not in endings] or files
    return hash_values([file.checked.content.hash for file in read])


def _training_row_warnings(state: RunState, todays_facts: Json) -> list[str]:
    """Return a warning if the run's files give other examples or tokens today than they gave its release."""
    old_facts = {"sources": todays_facts["sources"]} | state.facts  # 0.1.0 recorded no sources.
    if all(old_facts[name] == todays_facts[name] for name in ("examples", "tokens", "sources")):
        return []
    return [
        f"An earlier release began this run, and its rows differ under today's rules. After step {state.step:,} it "
        f"trains on {counted(todays_facts['examples'], 'example')} of {todays_facts['tokens']:,} tokens, where it had "
        f"{old_facts['examples']:,} of {old_facts['tokens']:,}. To be rid of what it learned from the old rows, start "
        "a new run."
    ]


def _held_out_row_warnings(state: RunState, data: TrainingData) -> list[str]:
    """Return a warning if the run can no longer be scored on all the rows that its release held out."""
    withheld = sum(len(part.held_out) for part in data.train.parts)
    scored = len(data.validation or ())
    scores_all = scored > 0 and scored >= min(withheld, DEFAULT_MAX_HELD_OUT - len(data.sources))
    if scores_all or state.job["data"]["validation"] == 0:
        return []
    return [
        f"An earlier release began this run, and its held-out rows differ: {scored:,} are left to score that it "
        "is known not to have trained on. The kept checkpoints are scored again on those."
    ]


def parent_order(parent: RunReader, plan: Plan) -> tuple[Json, list[str]]:
    """Return facts and warnings for a branch from `parent`. Both are empty unless the parent is a run of 0.1.0.

    That release's checkpoints do not say which rows were seen, so the fact `parent_order` says how to find them.
    """
    state = parent.read_state()
    if not (state.unmigrated and plan.data) or "sources" in state.facts:
        return {}, []
    has_same_files = state.content["data.train"] == plan.content["data.train"]
    if not has_same_files or state.facts["examples"] != len(plan.data.train):
        return {}, ["The parent run has no record of the rows that it has seen, so this branch may repeat some."]
    order = {
        "seed": state.job["seed"],
        "shuffle": state.job["data"]["shuffle"],
        "weights": [source["weight"] for source in state.job["data"]["train"] if source["weight"]],
        "batch_size": state.job["train"]["batch_size"],
    }
    return {"parent_order": order}, []
