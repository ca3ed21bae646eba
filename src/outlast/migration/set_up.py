"""Turning what a run of an earlier release relied on into recorded values, when it is continued or exported."""

from typing import Any

from outlast.data.readers.files import PROSE
from outlast.data.sampling.split import DEFAULT_MOST
from outlast.data.tokenize.source import Loaded
from outlast.data.training_data import TrainingData
from outlast.errors import InputError
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.migration.models import with_recorded_model
from outlast.migration.rows import load_sources, released_splits
from outlast.runs.journal.messages import Migrated
from outlast.runs.journal.state import RunState
from outlast.runs.views.reader import Run, journal_of
from outlast.storage.cache import digest
from outlast.storage.records import Json
from outlast.text import counted
from outlast.training.planning.ancestry import Ancestors, origin_of_run
from outlast.training.planning.plan import Plan

_UNREAD_BY_BOTH = {".xlsx"}


def with_recorded_values(job: Job, state: RunState) -> Job:
    """`job`, with the model and the held-out rows of the run with that state. Its own paths are used."""
    job = with_recorded_model(job, state)
    if not (state.unmigrated and job.model and job.trains and state.job["data"]["train"]):
        return job
    try:
        own, train, files = load_sources(ModelJob.of(job))
    except InputError:  # Whatever needs the rows will meet this error itself.
        return job
    if not _has_same_files(state, train):  # Set-up refuses it.
        return job
    before = Ancestors(origin_of_run(state))(train + files)
    return job.changed(data={"split": released_splits(own, state, train, files, before), "ignore": own.data.ignore})


def migrated(state: RunState, plan: Plan) -> Migrated | None:
    """What the run began with, in the terms of today's `plan`, and what now differs."""
    if not (state.unmigrated and plan.data):
        return None
    job = state.job | {"data": state.job["data"] | {"ignore": plan.job.data.ignore}}
    if plan.job.data.validation == 0 and any(split.share != 0 for split in plan.data.splits):
        job = job | {"data": job["data"] | {"validation": 0.0}}  # No held-out row is left to score.
    facts = {name: plan.facts[name] for name in ("examples", "epoch_examples", "tokens", "sources")}
    facts["first_examples"] = state.facts["examples"]
    if "steps" in plan.facts and not state.parent:
        facts["steps"] = plan.facts["steps"]
    content = state.content | _same_content(state, plan.data, plan.tokenizer)
    warnings = _differences(state, plan.facts, plan.data)
    if plan.job.data.ignore:
        warnings.append(
            f"An earlier release began this run, and passed over the columns {', '.join(plan.job.data.ignore)}. They "
            "are still passed over, as data.ignore records. To have them read, start a new run."
        )
    return Migrated(job, content, facts, warnings)


def _same_content(state: RunState, data: TrainingData, tokenizer: Any) -> dict[str, str]:
    """Today's hashes of inputs that have not changed, but of which more is read now."""
    same = {}
    if (
        isinstance(tokenizer.chat_template, dict)
        and digest(tokenizer.get_chat_template()) == state.content["chat template"]
    ):
        same["chat template"] = data.content["chat template"]
    if _has_same_files(state, data.sources):
        same["data.train"] = data.content["data.train"]
    return same


def _has_same_files(state: RunState, sources: list[Loaded]) -> bool:
    """A folder may have further files of kinds that the release passed over."""
    files = [source.prepared.source.files for source in sources]
    readings = [files]
    for unread in (_UNREAD_BY_BOTH, {*_UNREAD_BY_BOTH, *PROSE} - {".txt"}):
        readings.append([[file for file in each if file.ending not in unread] or each for each in files])
    hashes = (digest([digest([file.checked.content.hash for file in each]) for each in read]) for read in readings)
    return state.content["data.train"] in hashes


def _differences(state: RunState, facts: Json, data: TrainingData) -> list[str]:
    found = []
    then = (state.facts["examples"], state.facts["tokens"], state.facts.get("sources", facts["sources"]))
    if then != (facts["examples"], facts["tokens"], facts["sources"]):
        found.append(
            f"An earlier release began this run, and its rows differ under today's rules. After step {state.step:,} it "
            f"trains on {counted(facts['examples'], 'example')} of {facts['tokens']:,} tokens, where it had "
            f"{then[0]:,} of {then[1]:,}. To be rid of what it learned from the old rows, start a new run."
        )
    withheld = sum(len(part.left_out) for part in data.train.parts)
    scored = len(data.validation or ())
    if state.job["data"]["validation"] != 0 and (
        not scored or scored < min(withheld, DEFAULT_MOST - len(data.sources))
    ):
        found.append(
            f"An earlier release began this run, and its held-out rows differ: {scored:,} are left to score that it "
            "is known not to have trained on. The kept checkpoints are scored again on those."
        )
    return found


def parent_order(parent: Run | None, plan: Plan) -> tuple[Json, list[str]]:
    """Facts and warnings for a branch of a run of 0.1.0, whose checkpoints do not say which rows it has seen."""
    state = journal_of(parent).state if parent else None
    if not (state and state.unmigrated and plan.data) or "sources" in state.facts:
        return {}, []
    if (state.content["data.train"], state.facts["examples"]) != (plan.content["data.train"], len(plan.data.train)):
        return {}, ["The parent run has no record of the rows that it has seen, so this branch may repeat some."]
    order = {"seed": state.job["seed"], "shuffle": state.job["data"]["shuffle"]}
    order["weights"] = [source["weight"] for source in state.job["data"]["train"] if source["weight"]]
    order["batch_size"] = state.job["train"]["batch_size"]
    return {"parent_order": order}, []
