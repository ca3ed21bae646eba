"""From a whole job to what its parts take, and those parts called in this process as a worker would."""

from outlast.exports import exporter
from outlast.job.resolved import ModelJob
from outlast.runs.journal.metadata import RunMetadata
from outlast.training.objectives import data_spec
from outlast.training.validation import evaluator_of
from outlast.workers.run_inputs import export_source_of


def spec_of(job):
    return ModelJob.of(job).model_spec


def data_of(job):
    return data_spec(ModelJob.of(job))


def check_evals(plan):
    return evaluator_of(plan.job).check(plan.job.best, plan.job.exports)


def score_checkpoint(job, name, weights, keys=None):
    return evaluator_of(ModelJob.of(job), keys).score_weights([name], weights, "cpu")[name]


def write_export(job, name, weights, folder, precision=None):
    source = export_source_of(ModelJob.of(job), None, weights, RunMetadata(precision=precision))
    exporter.write_export(source, job.exports[name], name, folder)


def score_export(job, name, folder):
    return exporter.score_export(evaluator_of(job), job.model_evals, job.exports[name], name, folder, "cpu")


def export_warnings(plan):
    return exporter.check_exports(export_source_of(plan.job, plan.tokenizer), plan.job.exports)
