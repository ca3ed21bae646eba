"""A second model that an objective compares with and never trains: a teacher, or a copy of the starting model."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.kernels.backends import backend_for_job, backend_for_scoring
from outlast.kernels.forward import Forward
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import is_quantized, read_stored_config
from outlast.models.loading.loader import load_model, load_trained
from outlast.models.sample import Sample
from outlast.training.parallel.sharded import Sharded
from outlast.training.parallel.strategies import ParallelStrategy

TEACHER_KEY = "train.teacher"


class FrozenModel:
    """The forward pass of a model that is not trained. Nothing that it returns has a gradient."""

    def __init__(
        self,
        model: PreTrainedModel,
        precision: str,
        backend: str,
        compared_config: PretrainedConfig,
        call: Callable[[Callable[[], Tensor]], Tensor] = operator.call,
    ) -> None:
        """`compared_config` is that of the model that this one is compared with. A sharded model needs its `call`."""
        self.model = model
        self._forward = Forward(model, precision, backend)
        self._call = call
        self.shared_vocab_size = min(config.get_text_config().vocab_size for config in (model.config, compared_config))
        """How many token ids both models have. Models with one tokenizer are often padded to different sizes."""

    @torch.no_grad()
    def hidden_states(self, samples: Sequence[Sample]) -> Tensor:
        """Return the hidden state that predicts each token under the loss masks. `logits` takes any slice of it."""
        return self._call(lambda: self._forward.hidden_states(samples))

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        return self._forward.logits(states)

    @torch.no_grad()
    def token_log_probs(self, samples: Sequence[Sample], temperature: float) -> Tensor:
        """Return the log-probability of each token under the loss masks, in order."""
        return self._call(lambda: self._forward.token_log_probs(samples, temperature))


def load_for_training(
    key: str,
    spec: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    precision: str,
    device: torch.device,
    strategy: ParallelStrategy,
) -> FrozenModel:
    """Load the model that the setting `key` names, beside the model that `strategy` trains.

    It is sharded if the trained model is, unless it is stored quantized.
    """
    trained_config = strategy.model.config
    if isinstance(strategy, Sharded) and not is_quantized(read_stored_config(spec, key)):
        sharded = strategy.shard_frozen_model(spec, tokenizer, precision)
        backend = backend_for_job(sharded.model.config, spec.changed(is_sharded=True)).backend.name
        return FrozenModel(sharded.model, precision, backend, trained_config, sharded.call)
    model = load_trained(spec, tokenizer, None, precision, device).requires_grad_(False)
    return FrozenModel(model, precision, backend_for_scoring(model, spec), trained_config)


def load_for_scoring(
    spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, scored_model: PreTrainedModel
) -> FrozenModel:
    """Load a model beside `scored_model`, in the way that evals load their models."""
    model = load_model(spec, tokenizer, None, precision, scored_model.device).requires_grad_(False)
    return FrozenModel(model, precision, backend_for_scoring(model, spec), scored_model.config)


def check_teacher(teacher: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise InputError unless the teacher can be read, and gives each token of the student's `tokenizer` its id."""
    read_stored_config(teacher, TEACHER_KEY)
    try:
        teacher_ids = load_tokenizer(teacher).get_vocab()
    except InputError as error:
        raise InputError(f"the teacher's tokenizer is needed to compare it: {error}", TEACHER_KEY) from None
    student_ids = tokenizer.get_vocab()
    differing = sorted(token for token, token_id in student_ids.items() if teacher_ids.get(token) != token_id)
    if differing:
        raise InputError(
            f"the teacher {teacher.pretrained} has another tokenizer: {len(differing):,} of the student's "
            f"{len(student_ids):,} tokens, such as {differing[0]!r}, have another id there or none. Choose a "
            "teacher of the student's family, or for a student from scratch set model.tokenizer to the teacher.",
            TEACHER_KEY,
        )
