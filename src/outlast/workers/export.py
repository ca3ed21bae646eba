"""One try of an export: a process that writes it, then a new one that loads and scores it."""

from contextlib import ExitStack

from outlast.exports.card import model_card
from outlast.exports.card_example import Example
from outlast.exports.exporter import check_gate, score_export, write_export
from outlast.job.resolved import ModelJob
from outlast.runs import layout
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport
from outlast.runs.journal.metadata import RunMetadata
from outlast.storage.hashed_files import put_bytes, put_folder, scratch_folder
from outlast.training.validation import evaluator_of
from outlast.workers.main import Assignment
from outlast.workers.run_inputs import source_of, unchanged_inputs
from outlast.workers.tries import Try, local_copy, store_score, take_machine


def run_export(assignment: Assignment) -> ExitReport:
    this, facts = Try(assignment), RunMetadata.load(assignment.task.facts)
    with scratch_folder(this.store, assignment.path) as folder:
        with this.model() as (job, weights):
            export = job.exports[this.work.name]
            write_export(source_of(job, None, weights, facts), export, this.work.name, folder, this.device)
        return ExitReport(Cause.COMPLETED, files=put_folder(this.store, layout.exported(assignment.path), folder))


def run_score(assignment: Assignment) -> ExitReport:
    """It reads no journal, unless a Trainer ran, so `outlast export` starts it too."""
    store, path, asked = assignment.store, layout.exported(assignment.path), assignment.task.scoring
    assert asked
    device, content, name = take_machine(assignment), RunMetadata.load(assignment.task.facts).content, asked.export
    written = store.read_message(layout.ending(assignment.path, "export"), ExitReport)
    files = written.files if written else {}
    evals = {key: spec for key, spec in assignment.job.model_evals.items() if f"eval/{key}" in asked.keys}
    with ExitStack() as stack:
        if assignment.job.model:
            job = stack.enter_context(unchanged_inputs(ModelJob.of(assignment.job), content, evals))
        else:
            job = stack.enter_context(Try(assignment).model())[0]
        folder = local_copy(store, path, files, stack)
        evaluator = evaluator_of(job.model_copy(update={"evals": evals}), asked.keys if content else None)
        example = Example(job, evaluator.inputs.data, evaluator.inputs.tokenizer)
        scored = score_export(evaluator, evals, job.exports[name], name, folder, device, example.answer_with)
        scores = {key: store_score(assignment, key, each) for key, each in scored.items()}
        precisions = sorted({evaluator.precision(key, device) for key in evals})
        card = model_card(job, asked, folder, content, scores, precisions, example)
    files[layout.CARD] = put_bytes(store, f"{path}/{layout.CARD}", card.encode())
    if gate := job.exports[name].max_drop:
        check_gate(name, gate, scores, asked.reference)
    return ExitReport(Cause.COMPLETED, files=files, scores=scores)
