"""One try of an export: a process that writes it, then a new process that loads and scores it."""

from contextlib import ExitStack

from outlast.errors import OutlastError
from outlast.exports.card import model_card
from outlast.exports.card_example import CardExample
from outlast.exports.card_findings import findings_section
from outlast.exports.exporter import score_export, write_export
from outlast.exports.gate import check_gate
from outlast.grading.results import EvalResult
from outlast.job.resolved import ModelJob
from outlast.job.settings.evals import MaxDrop
from outlast.runs import layout
from outlast.runs.journal.entries import Cause, Score, Work
from outlast.runs.journal.messages import ExitReport, Scoring
from outlast.runs.journal.metadata import RunMetadata
from outlast.runs.views.pairing import Scored
from outlast.runs.views.reader import RunReader
from outlast.runs.views.stored_results import read_rows
from outlast.storage.hashed_files import put_bytes, put_folder, scratch_folder
from outlast.storage.records import Json
from outlast.storage.store import open_store
from outlast.training.validation import evaluator_of
from outlast.workers.assignment import Assignment
from outlast.workers.run_inputs import export_source_of, unchanged_inputs
from outlast.workers.tries import Try, kernels_for, local_copy, set_up_process, store_score


def run_export(assignment: Assignment) -> ExitReport:
    """Write the export that the journal gives this process into the run folder, and list its files in the report."""
    this_try = Try(assignment)
    name = this_try.work.name
    facts = RunMetadata.load(assignment.task.facts)
    with scratch_folder(assignment.store, assignment.path) as folder:
        with kernels_for(assignment, this_try.device), this_try.model() as (job, weights):
            write_export(export_source_of(job, None, weights, facts), job.exports[name], name, folder, this_try.device)
        files = put_folder(assignment.store, layout.exported(assignment.path), folder)
    return ExitReport(Cause.COMPLETED, files=files)


def run_score(assignment: Assignment) -> ExitReport:
    """Load the export that `run_export` wrote, score it, write its card, and hold it to its `max_drop`.

    `outlast export` starts this outside the run too, and then names the run in the task.
    """
    request = assignment.task.scoring
    assert request
    store = assignment.store
    name = request.export
    export_path = layout.exported(assignment.path)
    device = set_up_process(assignment)
    content = RunMetadata.load(assignment.task.facts).content
    written = store.read_message(layout.exit_report(assignment.path, "export"), ExitReport)
    files = written.files if written else {}
    evals = {key: spec for key, spec in assignment.job.model_evals.items() if f"eval/{key}" in request.keys}

    with ExitStack() as stack:
        stack.enter_context(kernels_for(assignment, device))
        if assignment.job.model:
            job = stack.enter_context(unchanged_inputs(ModelJob.of(assignment.job), content, evals))
        else:
            job, _ = stack.enter_context(Try(assignment).model())
        folder = local_copy(store, export_path, files, stack)
        evaluator = evaluator_of(job.model_copy(update={"evals": evals}), request.keys if content else None)
        example = CardExample(job, evaluator.inputs.data, evaluator.inputs.tokenizer)
        results = score_export(evaluator, evals, job.exports[name], name, folder, device, example.answer_with)
        gate = job.exports[name].max_drop
        failure = _hold_to_gate(assignment, request, gate, results) if gate else None
        scores = {key: store_score(assignment, key, scored) for key, scored in results.items()}
        precisions = sorted({evaluator.precision(key, device) for key in evals})
        unfair = RunMetadata.load(assignment.task.facts).evals_of_trained_rows
        fair_results = {eval_name: result for eval_name, result in results.items() if eval_name not in unfair}
        findings = findings_section(job, fair_results, _start_rows(assignment, request))
        card = model_card(job, request, folder, content, scores, precisions, example, findings)

    files[layout.CARD] = put_bytes(store, f"{export_path}/{layout.CARD}", card.encode())
    if failure:
        raise failure
    return ExitReport(Cause.COMPLETED, files=files, scores=scores)


def _start_rows(assignment: Assignment, request: Scoring) -> dict[str, list[Json]]:
    """Return the starting model's rows of each `generate` eval, where the run has scored it on the export's rows."""
    names = [name for name, spec in assignment.job.evals.items() if spec.type == "generate"]
    if not names or not request.step:
        return {}
    store = open_store(assignment.task.run) if assignment.task.run else assignment.store
    results = RunReader(store).read_state().results
    found = {name: results.get(Work("eval", name, request.keys.get(f"eval/{name}", ""), 0).id) for name in names}
    return {name: read_rows(store, result) for name, result in found.items() if result}


def _hold_to_gate(
    assignment: Assignment, request: Scoring, gate: MaxDrop, results: dict[str, EvalResult]
) -> OutlastError | None:
    """Add the gate's verdict to its eval's notes, for the card. Return the error to raise once the card is written."""
    eval_name = gate.metric.partition("/")[0]
    result = results[eval_name]
    samples = getattr(assignment.job.evals[eval_name], "samples", 1)
    reference = request.reference.get(eval_name, Score())
    reference_rows = RunReader(assignment.store).predictions(eval_name, request.step) if "rows" in reference else []
    export = Scored(Score(metrics=result.metrics, spread=result.spread), result.rows, samples)
    try:
        result.notes.append(check_gate(request.export, gate, Scored(reference, reference_rows, samples), export))
    except OutlastError as error:
        result.notes.append(str(error))
        return error
    return None
