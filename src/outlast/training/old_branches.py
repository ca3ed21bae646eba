"""What a parent run read, worked out from its journal. It is for checkpoints of version 0.1.0, which do not say."""

from contextlib import suppress
from itertools import islice, permutations

from outlast.cache import digest
from outlast.context import Checkpoint
from outlast.data.loading import TrainingData, load_data
from outlast.data.readers.sources import find_files
from outlast.errors import InputError
from outlast.job.identity import identity
from outlast.job.resolved import TrainingJob
from outlast.job.settings import Job
from outlast.models.tokenizer import load_tokenizer
from outlast.runs import Json
from outlast.runs.reader import Run, open_run
from outlast.training.objectives import data_spec

_MOST_GUESSES = 50_000


def first_claim(checkpoint: Checkpoint) -> Json:
    """The `Claimed` entry that began the run whose checkpoint this is."""
    return _first_claim(open_run(checkpoint.path.rpartition("/attempts/")[0]))


def _first_claim(run: Run) -> Json:
    return next(event["fields"] for event in run.events() if event["kind"] == "Claimed")


def _parent(claim: Json) -> tuple[TrainingJob, dict[str, str]] | None:
    """Its settings and the hashes of its inputs, unless it has been removed."""
    with suppress(InputError):
        run = open_run(claim["parent"]["run"])
        if (first := _first_claim(run))["run_id"] == claim["parent"]["run_id"]:
            return TrainingJob.model_validate(run.settings), first["content"]
    return None


def reads_as_parent(claim: Json) -> bool:
    """Whether the branch is known to have its parent's order."""

    def order(job: Job, content: dict[str, str]) -> Json:
        settings = identity(job.changed(data={"skip_steps": 0}), {"data.train": content["data.train"]})
        return {key: value for key, value in settings.items() if not key.startswith(("model", "train"))}

    parent = _parent(claim)
    return bool(parent and order(*parent) == order(Job.model_validate(claim["job"]), claim["content"]))


def parent_data(claim: Json, job: TrainingJob, data: TrainingData) -> tuple[TrainingJob, TrainingData] | None:
    """The parent's settings for reading, and what it read, if each file is in its old place or among the branch's."""
    if not (parent := _parent(claim)):
        return None
    theirs, content = parent
    ours = {source.prepared.source.path: source.prepared.content for source in data.sources}
    places = [(source.path, _content_at(source.path)) for source in theirs.data.train]
    lost = [index for index, (_, found) in enumerate(places) if not found]
    for moved in islice(permutations(ours.items(), len(lost)), _MOST_GUESSES):
        guess = dict(enumerate(places)) | dict(zip(lost, moved, strict=True))
        if digest([found for _, found in guess.values()]) == content["data.train"]:
            break
    else:
        return None
    sources = [source.model_copy(update={"path": guess[n][0]}) for n, source in enumerate(theirs.data.train)]
    # Validation files of their own take nothing from training.
    share = 0.0 if isinstance(theirs.data.validation, list) else theirs.data.validation
    theirs = theirs.model_copy(update={"model": job.model}).changed(data={"train": sources, "validation": share})
    if content["chat template"] == data.content["chat template"]:  # its file may have moved too
        theirs = theirs.changed(data={"chat_template": job.data.chat_template})
    with suppress(InputError):
        return theirs, load_data(data_spec(theirs), load_tokenizer(theirs.model_spec))
    return None


def _content_at(path: str) -> str | None:
    with suppress(InputError):
        return digest([file.checked.content.hash for file in find_files(path, None)[0]])
    return None
