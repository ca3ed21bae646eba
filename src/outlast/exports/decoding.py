"""How an export chooses its tokens for a client that gives no settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outlast.data.training_data import other_source
from outlast.errors import InputError
from outlast.job.resolved import ModelJob, ModelSpec
from outlast.job.settings.evals import GenerateEval
from outlast.models.chat.tokenizer import generation_settings

# What transformers takes where a generation config samples and names no top_k.
_USUAL_TOP_K = 50


@dataclass(frozen=True)
class Decoding:
    """Each default turns its step off. All are written out, since every server has other defaults of its own."""

    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def is_greedy(self) -> bool:
        return not self.temperature


def decoding_of(job: ModelJob) -> Decoding:
    """What the job's exports carry."""
    return scored_decoding(job) or own_decoding(job.model_spec)


def scored_decoding(job: ModelJob) -> Decoding | None:
    """That of a `generate` eval with a match or a reward: the one that chooses the best checkpoint, or the first."""
    choosing = job.best.metric.partition("/")[0] if job.best else None
    for name in sorted(job.evals, key=lambda name: name != choosing):
        spec = job.evals[name]
        if isinstance(spec, GenerateEval) and _scores_answers(spec, job):
            temperature = float(spec.samples > 1) if spec.temperature is None else spec.temperature
            return Decoding(temperature, spec.top_k or 0, spec.top_p) if temperature else Decoding()
    return None


def own_decoding(spec: ModelSpec) -> Decoding:
    """The starting model's, as transformers reads its generation config."""
    settings = generation_settings(spec)
    penalty = _number(settings, "repetition_penalty", 1)
    top_k = int(_number(settings, "top_k", _USUAL_TOP_K))
    if not settings.get("do_sample") or top_k == 1:
        return Decoding(repetition_penalty=penalty)
    return Decoding(
        temperature=_number(settings, "temperature", 1),
        top_k=max(top_k, 0),
        top_p=_number(settings, "top_p", 1),
        min_p=_number(settings, "min_p", 0),
        repetition_penalty=penalty,
    )


def _number(settings: Mapping[str, Any], key: str, default: float) -> float:
    value = settings.get(key)
    return float(value if isinstance(value, int | float) else default)


def _scores_answers(spec: GenerateEval, job: ModelJob) -> bool:
    if spec.rewards or spec.match:
        return bool(spec.rewards) or spec.match != "none"
    if spec.prompts:
        return False
    # With no match named, the eval has one if its rows have answers. Only rows for rewards may be trained on without.
    if not spec.data and not job.train.rewards:
        return True
    paths = spec.data or job.data.validation
    paths = paths if isinstance(paths, list) else [source.path for source in job.data.train]
    sources = [other_source(path, job.data_spec(pairs=False), "evals") for path in paths]
    try:
        meanings = (entry.meaning for source in sources for entry in source.entries(need_answer=False))
        return any(isinstance(meaning, tuple) and meaning[0].is_answered for meaning in meanings)
    except InputError:  # the rows are gone, so they score nothing
        return False
