"""The job's objective, measured for each example without training, and the job's evals with that."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from outlast.data.sampling.batches import Batch, split_step
from outlast.data.tokenize.examples import AnyExamples
from outlast.devices.hardware import DTYPES, USABLE_SHARE
from outlast.errors import InputError
from outlast.evals.evaluator import Evaluator, Keys
from outlast.evals.likelihood import precision_of
from outlast.evals.results import Inputs
from outlast.job.resolved import ModelJob
from outlast.kernels.forward import Forward
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import load_config
from outlast.models.loading.placement import fit
from outlast.models.loading.starting_model import empty_model
from outlast.text import counted
from outlast.training.objectives import NextToken, data_spec, objective_of
from outlast.training.objectives.base import EVAL_TOKENS, Objective


def evaluator_of(job: ModelJob, keys: Keys = None, tokenizer: Any = None, config: Any = None) -> Evaluator:
    """For the job's own model, or for one with that tokenizer and config."""
    tokenizer = tokenizer or load_tokenizer(job.model_spec)
    config, scorer = config or load_config(job.model_spec, tokenizer), partial(Validation, job, tokenizer)
    inputs = Inputs(data_spec(job), tokenizer, config, scorer, job.workdir, job.places)
    return Evaluator(job.model_evals, job.model_spec, inputs, keys)


def check_scoring_fits(job: ModelJob, tokenizer: Any, precision: str, gpu_bytes: int, gpus: int) -> None:
    """A checkpoint is scored on one node, with that many GPUs. An export can also be read from the disk as it runs."""
    shared = [name for name in job.model_evals if name not in job.eval_compute]
    counts = {name: own.gpus for name, own in job.eval_compute.items() if own.gpus and name in job.model_evals}
    if not (counts := counts | dict.fromkeys(shared, gpus)):
        return
    specs, name = [job.model_spec, *objective_of(job).other_models.values()], min(counts, key=counts.__getitem__)
    with torch.random.fork_rng(devices=[]):
        models = nn.ModuleDict(
            {str(n): empty_model(each, load_config(each, tokenizer), DTYPES[precision]) for n, each in enumerate(specs)}
        )
    if not fit(models, [(index, gpu_bytes * USABLE_SHARE) for index in range(counts[name])], bool(job.model.quantize)):
        raise InputError(
            f"Eval {name} could not score this model, which does not fit on {counted(counts[name], 'GPU')} of "
            f"{gpu_bytes / 1e9:.0f} GB. Give each node more GPUs, or the eval more with evals.{name}.compute.gpus; or "
            "remove it (for val, set data.validation=0).",
            f"evals.{name}",
        )


class Validation:
    """The `loss` eval's `Scorer`."""

    def __init__(self, job: ModelJob, tokenizer: Any, examples: AnyExamples) -> None:
        self._job, self._tokenizer, self._examples = job, tokenizer, examples
        own = self._objective(job)
        self.metrics, self.lower_is_better, self.log_perplexity = own.metrics, own.lower_is_better, own.log_perplexity

    def before_loading(self, precision: str, device: Any) -> None:
        self._objective(self._job).before_scoring(self._examples, self._tokenizer, precision, device)

    @torch.no_grad()
    def score(self, model: Any, kernels: str, batch_size: int | None) -> list[dict[str, float]]:
        objective = self._objective(self._job.changed(train={"kernels": "plain"}) if kernels == "plain" else self._job)
        precision, scores = precision_of(model), {}
        objective.before_scoring(self._examples, self._tokenizer, precision, model.device)
        objective.load(self._tokenizer, model.config, precision, model.device)
        forward = Forward(model, precision, kernels)
        for batch in self._batches(batch_size, kernels):
            values = {name: column.tolist() for name, column in objective.measure_each(forward, batch).items()}
            for place, (index, example) in enumerate(zip(batch.indices, batch.examples, strict=True)):
                scores[index] = {name: values[name][place] for name in values} | {"weight": objective.weight(example)}
        return [scores[index] for index in range(len(self._examples))]

    def _objective(self, job: ModelJob) -> Objective:
        """A job that learns from pairs or from rewards may be scored on other rows too."""
        own = objective_of(job)
        is_other = bool(job.train.rewards) or (own.takes_pairs and len(self._examples[0]) != 2)
        return NextToken(own.train, own.spec) if is_other else own

    def _batches(self, batch_size: int | None, kernels: str) -> Iterator[Batch]:
        for start in range(0, len(self._examples), size := batch_size or 256):
            batch = Batch.of(self._examples, range(start, min(start + size, len(self._examples))))
            yield from [batch] if batch_size else split_step(batch, 1, EVAL_TOKENS, kernels)[0]
