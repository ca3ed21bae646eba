"""How `evaluate` reads its evals' rows: with the settings of the run that it scores, and with what warnings."""

from dataclasses import replace
from pathlib import Path

from outlast.data.formats.source import Source
from outlast.data.sampling.training_data import file_sources, source_at, training_sources
from outlast.data.tokenize.loaded_source import as_examples, length_warnings
from outlast.data.tokenize.source_warnings import source_warnings
from outlast.data.tokenize.token_cache import prepare_source, tokenizer_digests
from outlast.errors import InputError
from outlast.evals.base import EvalInputs
from outlast.evals.evaluator import Evaluator
from outlast.job.resolved import DataSpec
from outlast.job.settings.evals import GenerateEval, LossEval
from outlast.job.settings.job import Job
from outlast.job.settings.training import Data
from outlast.runs import layout
from outlast.runs.views.reader import open_reader
from outlast.storage.records import Json


def reading_like_run(job: Job, model: str) -> Job:
    """Return the job with the settings by which the run at `model` reads rows, where the job has none of its own.

    The job is unchanged if `model` is no run, or if it has training rows, since its settings are then for those. The
    run's system prompt and chat template need no copying: they are in the tokenizer of its export.
    """
    is_run = "://" in model or Path(model, layout.JOURNAL).is_dir()
    if job.trains or not is_run:
        return job
    run_data = Job.model_validate(open_reader(model).settings).data
    given = job.data.model_fields_set
    borrowed: Json = {"ignore": run_data.ignore, "spellings": run_data.spellings}
    if not given & {"columns", "format"}:
        borrowed |= column_settings(run_data)
    return job.changed(data={key: value for key, value in borrowed.items() if key not in given})


def column_settings(data: Data) -> Json:
    """Return the `columns` and `format` that all of a run's training sources are read with, or else the run's own."""
    shared: Json = {"columns": data.columns, "format": data.format}
    of_sources = []
    for source in data.train:
        has_own = source.columns is not None or source.format is not None
        of_sources.append({"columns": source.columns or {}, "format": source.format or {}} if has_own else shared)
    if of_sources and all(settings == of_sources[0] for settings in of_sources):
        return of_sources[0]
    return shared


def all_sources(data: DataSpec) -> list[Source]:
    """Return the sources of a job's training rows, and then any files of its validation and test rows."""
    sources = list(training_sources(data))
    for key, paths in (("data.validation", data.validation), ("data.test", data.test)):
        if isinstance(paths, list):
            sources += [source_at(path, data, key) for path in paths]
    return sources


def reading_warnings(evaluator: Evaluator) -> list[str]:
    """Return the warnings about the rows of the `loss` and `generate` evals: what in them is skipped or left out."""
    data = evaluator.inputs.data
    warnings: list[str] = []
    for name, spec in evaluator.evals.items():
        if not isinstance(spec, LossEval | GenerateEval) or (isinstance(spec, GenerateEval) and spec.prompts):
            continue
        own_paths = list(spec.data.values()) if isinstance(spec.data, dict) else spec.data
        if own_paths:
            sources = [source_at(path, data, f"evals.{name}.data") for path in own_paths]
        else:
            sources = file_sources(data, spec.split) or list(training_sources(data))
        for source in sources:
            warnings += _warnings_about(source, evaluator.inputs, is_answered=isinstance(spec, GenerateEval))
    return list(dict.fromkeys(warnings))


def _warnings_about(source: Source, inputs: EvalInputs, is_answered: bool) -> list[str]:
    """Return the warnings about one source. Rows that the model answers need no reply, and are never shortened."""
    tokenizer_digest, _ = tokenizer_digests(inputs.tokenizer)
    try:
        if is_answered:
            prepared = prepare_source(replace(source, prompts_only=True), inputs.tokenizer, tokenizer_digest)
            return source_warnings(prepared, prepared.kind, is_scored=True)
        loaded = as_examples(prepare_source(source, inputs.tokenizer, tokenizer_digest), inputs.data, inputs.tokenizer)
    except InputError:  # The eval reports any fault that matters to it, with the fix that suits its type.
        return []
    warnings = source_warnings(loaded.prepared, loaded.kind, is_scored=True)
    return warnings + length_warnings(loaded.name, loaded.all_examples)
