"""One try of an export: a process that writes it, then a new one that loads and scores it."""

from contextlib import ExitStack

from outlast.exports.scoring import score_export
from outlast.exports.writing import write_export
from outlast.runs import layout
from outlast.runs.entries import Json
from outlast.runs.hashed_files import put_bytes, put_folder, scratch_folder
from outlast.workers.main import Assignment
from outlast.workers.tries import Try, local_copy


def run_export(assignment: Assignment) -> Json:
    this = Try(assignment)
    with scratch_folder(this.store, this.path) as folder:
        with this.unchanged_inputs() as job:
            write_export(job, this.work.name, this.weights(), folder, assignment.task.facts)
        return {"files": put_folder(this.store, layout.exported(this.path), folder)}


def run_score(assignment: Assignment) -> Json:
    this = Try(assignment)
    work, state, path = this.work, this.state, layout.exported(this.path)
    files = this.store.read_json(layout.ending(this.path, "export"))["files"]
    results = {name: state.results.get(state.work("eval", name, work.step).id) for name in this.job.evals}
    reference = {name: result.score for name, result in results.items() if result and result.state == "completed"}
    with ExitStack() as stack, this.unchanged_inputs(*this.job.evals) as job:
        folder = local_copy(this.store, path, files, stack)
        scored = score_export(
            job, work.name, folder, reference, assignment.task.facts, work.step, this.device, state.keys
        )
        files[layout.CARD] = put_bytes(this.store, f"{path}/{layout.CARD}", (folder / layout.CARD).read_bytes())
    return {"files": files, "scores": {name: this.store_score(name, score) for name, score in scored.items()}}
