"""One try of an export: a process that writes it, then a new one that loads and scores it."""

from contextlib import ExitStack

from outlast.exports.card import model_card
from outlast.exports.exporting import check_gate, score_export, write_export
from outlast.exports.tensors import Source
from outlast.job.resolved import ModelJob
from outlast.models.tokenizer import load_tokenizer
from outlast.runs import Cause, Ending, Facts, layout
from outlast.runs.hashed_files import put_bytes, put_folder, scratch_folder
from outlast.training.validation import evaluator_of
from outlast.workers.main import Assignment
from outlast.workers.run_inputs import unchanged_inputs
from outlast.workers.tries import Try, local_copy, store_score, take_machine


def run_export(assignment: Assignment) -> Ending:
    this, facts = Try(assignment), Facts.load(assignment.task.facts)
    with scratch_folder(this.store, assignment.path) as folder:
        with unchanged_inputs(ModelJob.of(this.job), facts.content) as job:
            source = Source(job.model_spec, load_tokenizer(job.model_spec), this.weights(), facts.precision)
            write_export(source, job.exports[this.work.name], this.work.name, folder)
        return Ending(Cause.COMPLETED, files=put_folder(this.store, layout.exported(assignment.path), folder))


def run_score(assignment: Assignment) -> Ending:
    """It reads no journal, so `outlast export` starts it too."""
    store, path, asked = assignment.store, layout.exported(assignment.path), assignment.task.scoring
    assert asked
    device, content, name = take_machine(assignment), Facts.load(assignment.task.facts).content, asked.export
    written = store.read_message(layout.ending(assignment.path, "export"), Ending)
    files = written.files if written else {}
    evals = {key: spec for key, spec in assignment.job.model_evals.items() if f"eval/{key}" in asked.keys}
    job = ModelJob.of(assignment.job).model_copy(update={"evals": evals})
    with ExitStack() as stack, unchanged_inputs(job, content, evals) as job:
        folder, evaluator = local_copy(store, path, files, stack), evaluator_of(job, asked.keys)
        scored = score_export(evaluator, evals, job.exports[name], name, folder, device)
        scores = {key: store_score(assignment, key, each) for key, each in scored.items()}
        precisions = sorted({evaluator.precision(key, device) for key in evals})
        card = model_card(job, asked, folder, content, scores, precisions)
    files[layout.CARD] = put_bytes(store, f"{path}/{layout.CARD}", card.encode())
    if gate := job.exports[name].max_drop:
        check_gate(name, gate, scores, asked.reference)
    return Ending(Cause.COMPLETED, files=files, scores=scores)
