"""Scoring examples by the job's objective without training, and building the job's evaluator around that."""

from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.data.sampling.batches import Batch, split_step
from outlast.data.tokenize.examples import AnyExamples
from outlast.devices.base import Device
from outlast.devices.hardware import DTYPES, USABLE_SHARE
from outlast.errors import InputError
from outlast.evals.base import EvalInputs
from outlast.evals.evaluator import Evaluator, WorkKeys
from outlast.evals.likelihood import precision_of
from outlast.job.resolved import ModelJob, ModelSpec
from outlast.kernels.backends import BACKENDS, PLAIN, backend_for_scoring
from outlast.kernels.forward import Forward
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import load_config
from outlast.models.loading.loader import load_model
from outlast.models.loading.placement import fit_into_rooms
from outlast.models.loading.starting_model import empty_model
from outlast.text import counted
from outlast.training.frozen_model import load_for_scoring
from outlast.training.objectives import NextToken, data_spec, frozen_models, objective_of
from outlast.training.objectives.base import Reference
from outlast.training.reference_log_probs import ReferenceLogProbs, sample_log_probs

_MICRO_BATCH_TOKENS = 1024
# So many examples at a time are read, sorted by length, and divided into micro-batches.
_SORTED_EXAMPLES = 256


def evaluator_of(
    job: ModelJob,
    keys: WorkKeys = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    config: PretrainedConfig | None = None,
) -> Evaluator:
    """Return the evaluator of the job's evals: for the job's own model, or for one with that tokenizer and config."""
    tokenizer = tokenizer or load_tokenizer(job.model_spec)
    config = config or load_config(job.model_spec, tokenizer)
    make_scorer = partial(ObjectiveScorer, job, tokenizer)
    inputs = EvalInputs(job.model_spec, data_spec(job), tokenizer, config, make_scorer, job.workdir, job.places)
    return Evaluator(job.model_evals, job.model_spec, inputs, keys)


def check_scoring_fits(
    job: ModelJob, tokenizer: PreTrainedTokenizerBase, precision: str, gpu_bytes: int, gpus: int
) -> None:
    """Raise InputError if an eval could not hold the job's models on its GPUs, each of which has `gpu_bytes`.

    A checkpoint is scored on one node, with `gpus` GPUs unless the eval asks for its own. Exports need no such check,
    because an export can also be read from the disk as it runs.
    """
    gpus_by_eval = {
        name: compute.gpus for name, compute in job.eval_compute.items() if compute.gpus and name in job.model_evals
    }
    gpus_by_eval |= {name: gpus for name in job.model_evals if name not in job.eval_compute}
    if not gpus_by_eval:
        return
    name, fewest_gpus = min(gpus_by_eval.items(), key=lambda item: item[1])
    models = nn.ModuleDict()
    with torch.random.fork_rng(devices=[]):
        for number, spec in enumerate([job.model_spec, *frozen_models(job).values()]):
            models[str(number)] = empty_model(spec, load_config(spec, tokenizer), DTYPES[precision])
    rooms = [(index, gpu_bytes * USABLE_SHARE) for index in range(fewest_gpus)]
    if not fit_into_rooms(models, rooms, bool(job.model.quantize)):
        raise InputError(
            f"Eval {name} could not score this model, which does not fit on {counted(fewest_gpus, 'GPU')} of "
            f"{gpu_bytes / 1e9:.0f} GB. Give each node more GPUs, or the eval more with evals.{name}.compute.gpus; or "
            "remove it (for val, set data.validation=0; for drift, drift=false).",
            f"evals.{name}",
        )


class ObjectiveScorer:
    """The `loss` eval's `Scorer`: it gives the metrics of the job's objective for each of a set of examples.

    Examples that the objective cannot score, such as the rows of a job with rewards, get the next-token loss.
    """

    def __init__(self, job: ModelJob, tokenizer: PreTrainedTokenizerBase, examples: AnyExamples) -> None:
        self._job = job
        self._objective = objective_of(job)
        if self._objective.on_policy or (self._objective.takes_pairs and len(examples[0]) != 2):
            self._objective = NextToken(job.train)
        self._tokenizer = tokenizer
        self._examples = examples
        self.metrics = self._objective.reported.names
        self.lower_is_better = self._objective.reported.lower_is_better
        self.log_perplexity = self._objective.reported.log_perplexity

    def before_loading(self, precision: str, device: Device) -> None:
        """Put any reference log-probabilities into the cache, so that their model is gone when the scored one loads."""
        self._reference_log_probs(self._job.model_spec, precision, device)

    @torch.no_grad()
    def score(self, model: PreTrainedModel, backend: str, batch_size: int | None) -> list[dict[str, float]]:
        """Return, for each example in order, the sum of each metric over the example, and the example's `weight`."""
        job = self._job
        if backend == PLAIN.name:  # Then the model that it is compared with runs on that backend too.
            job = job.changed(train={"kernels": PLAIN.name})
        precision = precision_of(model)
        reference = self._reference_log_probs(job.model_spec, precision, model.device)
        frozen = None
        if self._objective.reference in (Reference.TEACHER, Reference.STARTING_MODEL):
            (spec,) = frozen_models(job).values()
            frozen = load_for_scoring(spec, self._tokenizer, precision, model)
        forward = Forward(model, precision, backend)

        scores: dict[int, dict[str, float]] = {}
        for batch in self._batches(batch_size, backend):
            if not self._objective.takes_pairs:  # Of any preference pair, only the chosen side is scored.
                batch = Batch([example[:1] for example in batch.examples], batch.indices)
            if reference:
                batch = reference.attach(batch)
            losses = self._objective.example_losses(forward, batch, frozen)
            columns = {name: values.tolist() for name, values in losses.items()}
            for place, (index, example) in enumerate(zip(batch.indices, batch.examples, strict=True)):
                scores[index] = {name: column[place] for name, column in columns.items()}
                scores[index]["weight"] = self._objective.weight_of(example)
        return [scores[index] for index in range(len(self._examples))]

    def _batches(self, batch_size: int | None, backend: str) -> Iterator[Batch]:
        """Yield the examples in batches of `batch_size`, or by default in micro-batches of like numbers of tokens."""
        size = batch_size or _SORTED_EXAMPLES
        for start in range(0, len(self._examples), size):
            batch = Batch.of(self._examples, range(start, min(start + size, len(self._examples))))
            if batch_size:
                yield batch
            else:
                yield from _micro_batches(batch, backend)

    def _reference_log_probs(self, spec: ModelSpec, precision: str, device: Device) -> ReferenceLogProbs | None:
        """Return the starting model's log-probabilities of the examples, or None if the objective needs none.

        The starting model is loaded only if the cache lacks some of them, and is freed again on return.
        """
        if self._objective.reference is not Reference.STARTING_LOG_PROBS:
            return None

        @cache
        def load_starting_model() -> tuple[Forward, str]:
            model = load_model(spec, self._tokenizer, None, precision, device)
            backend = backend_for_scoring(model, spec)
            return Forward(model, precision, backend), backend

        def compute(batch: Batch) -> Tensor:
            forward, backend = load_starting_model()
            by_index: dict[int, Tensor] = {}
            for micro_batch in _micro_batches(batch, backend):
                by_index.update(zip(micro_batch.indices, sample_log_probs(forward, micro_batch), strict=True))
            return torch.stack([by_index[index] for index in batch.indices])

        reference = ReferenceLogProbs(spec, self._examples)
        conditions = ["eval", precision, torch.device(device).type, spec.kernels]
        reference.fill(range(len(self._examples)), compute, conditions)
        return reference


def _micro_batches(batch: Batch, backend: str) -> list[Batch]:
    (of_only_rank,) = split_step(batch, 1, _MICRO_BATCH_TOKENS, pads=BACKENDS[backend].pads)
    return of_only_rank
