"""The decoding settings that an export carries, which apply when a client gives none of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

from outlast.data.sampling.training_data import source_at
from outlast.errors import InputError
from outlast.job.resolved import ModelJob, ModelSpec
from outlast.job.settings.evals import GenerateEval
from outlast.models.chat.tokenizer import generation_settings
from outlast.storage.records import Json

# transformers uses this where a generation config samples and names no top_k.
_TRANSFORMERS_DEFAULT_TOP_K = 50


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen. Each default turns its step off, and a temperature of 0 is greedy.

    Exports write out every field, since each server has other defaults. The `repr` is part of an export's identity.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def is_greedy(self) -> bool:
        return not self.temperature


@dataclass(frozen=True)
class ServedDecoding:
    """The decoding of a job's exports, and where it comes from."""

    settings: Decoding
    is_from_eval: bool
    """Whether an eval scored the model's answers under these settings. If not, they are the starting model's own."""

    @classmethod
    def of(cls, job: ModelJob) -> "ServedDecoding":
        """Work out a job's decoding. This may read the job's rows and its model's files, so keep the result."""
        scored = scored_decoding(job)
        return cls(scored or base_model_decoding(job.model_spec), is_from_eval=scored is not None)

    def needs_greedy_options(self, runtime_samples_by_default: bool) -> bool:
        """Return whether a request must ask for greedy decoding to get the answer that `outlast predict` gives.

        Only settings that come from an eval are sure to name a temperature, which overrides a runtime's default.
        """
        return self.settings != Decoding() or (runtime_samples_by_default and not self.is_from_eval)


def decoding_of(job: ModelJob) -> Decoding:
    """Return the decoding that a job's exports carry: that of its scored answers, or else the starting model's."""
    return ServedDecoding.of(job).settings


def scored_decoding(job: ModelJob) -> Decoding | None:
    """Return the decoding under which a job's answers are scored, or None if no `generate` eval judges them.

    Among several such evals, the eval that chooses the best checkpoint decides, or else the first.
    """
    for spec in _generate_evals(job):
        if not _judges_answers(spec, job):
            continue
        temperature = spec.temperature
        if temperature is None:
            temperature = 1.0 if spec.samples > 1 else 0.0
        return Decoding(temperature, spec.top_k or 0, spec.top_p) if temperature else Decoding()
    return None


def scored_schema(job: ModelJob) -> Json | None:
    """Return the JSON schema under which a job's answers are scored, and so are served, or None.

    The eval that decides `scored_decoding` decides this too. If no eval judges answers, the first with a schema does.
    """
    evals = _generate_evals(job)
    with_schema = [spec for spec in evals if spec.schema]
    if not with_schema:
        return None
    if len(evals) == 1:  # Whether it judges answers may take the job's files to tell.
        return evals[0].schema
    return next((spec for spec in evals if _judges_answers(spec, job)), with_schema[0]).schema


def _generate_evals(job: ModelJob) -> list[GenerateEval]:
    """Return a job's `generate` evals, beginning with the eval that chooses the best checkpoint."""
    best_eval = job.best.metric.partition("/")[0] if job.best else None
    evals = [job.evals[name] for name in sorted(job.evals, key=lambda name: name != best_eval)]
    return [spec for spec in evals if isinstance(spec, GenerateEval)]


def base_model_decoding(spec: ModelSpec) -> Decoding:
    """Return the decoding that transformers would take from the starting model's generation config."""
    settings = generation_settings(spec)
    penalty = _number_setting(settings, "repetition_penalty", 1)
    top_k = int(_number_setting(settings, "top_k", _TRANSFORMERS_DEFAULT_TOP_K))
    if not settings.get("do_sample") or top_k == 1:
        return Decoding(repetition_penalty=penalty)
    return Decoding(
        temperature=_number_setting(settings, "temperature", 1),
        top_k=max(top_k, 0),
        top_p=_number_setting(settings, "top_p", 1),
        min_p=_number_setting(settings, "min_p", 0),
        repetition_penalty=penalty,
    )


def _number_setting(settings: Mapping[str, object], key: str, default: float) -> float:
    value = settings.get(key)
    return float(value if isinstance(value, int | float) else default)


def _judges_answers(spec: GenerateEval, job: ModelJob) -> bool:
    """Return whether a `generate` eval has a match or a reward, and does not merely store the model's answers."""
    if spec.rewards:
        return True
    if spec.match:
        return spec.match != "none"
    # An eval that names no match gets one if its rows have answers.
    if spec.prompts:
        return False
    if not spec.data and not job.train.rewards:
        return True  # validation rows can lack answers only in a job that learns from rewards
    return _any_row_has_answer(spec.data or job.data.paths_behind(spec.split), job)


def _any_row_has_answer(paths: list[str], job: ModelJob) -> bool:
    """Return whether these files hold a conversation that ends in an answer. Files that cannot be read hold none."""
    sources = [source_at(path, job.data_spec(pairs=False), "evals") for path in paths]
    try:
        meanings = (entry.parsed for source in sources for entry in source.entries(need_answer=False))
        return any(isinstance(meaning, tuple) and meaning[0].is_answered for meaning in meanings)
    except InputError:
        return False
