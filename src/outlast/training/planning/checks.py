"""Checking a resolved training job. What would fail raises InputError, and what may surprise gets a warning."""

from collections.abc import Collection, Mapping

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from outlast.data.sampling.training_data import TrainingData
from outlast.devices.gpus import is_gpu_available
from outlast.devices.hardware import CPU, choose_precision
from outlast.errors import InputError
from outlast.job.resolved import ModelSpec, TrainingJob
from outlast.job.settings.training import Train
from outlast.models.hub.origins import origin_of
from outlast.models.loading.adapters import continued_adapter
from outlast.models.sizes import ModelSizes
from outlast.training.frozen_model import TEACHER_KEY, check_teacher
from outlast.training.objectives import OBJECTIVES, data_spec, frozen_models, longest_example, objective_of
from outlast.training.objectives.base import Reference
from outlast.training.optim.optimizer import OPTIMIZERS
from outlast.training.optim.schedule import Schedule
from outlast.training.rl.environment import Environment, require_prompts


def check_objective(job: TrainingJob, tokenizer: PreTrainedTokenizerBase, data: TrainingData) -> None:
    """Raise InputError if the job lacks the rows or the models that its objective declares it needs."""
    objective = objective_of(job)
    name = job.train.objective
    if objective.takes_pairs and data.kind != "preference":
        fix = "Name them with data.columns, or remove train.objective."
        raise InputError(f"{name} needs rows with a chosen and a rejected answer. {fix}", "train.objective")
    if objective.reference is Reference.STARTING_LOG_PROBS and not job.model.pretrained:
        cause = f"{name} holds a model near its starting point, so it needs model.pretrained."
        fix = "To learn the chosen answers from scratch, set train.objective=next_token."
        raise InputError(f"{cause} {fix}", "model.architecture")
    if objective.reference is Reference.TEACHER:
        check_teacher(frozen_models(job)[TEACHER_KEY], tokenizer)
    if objective.on_policy:
        require_prompts(data)
        if job.train.lr == "auto":
            cause = f"auto compares the losses of a few steps, which say nothing of how well {name} learns."
            raise InputError(f"{cause} Give a number, or try several with outlast sweep.", "train.lr")
        if job.model_spec.is_sharded:
            fix = "Use ddp, with model.lora if need be."
            raise InputError(f"each rank generates with a whole model. {fix}", "compute.parallelism")
        Environment(job.train, data, tokenizer).check()


def check_context(job: TrainingJob, data: TrainingData, config: PretrainedConfig, context_limit: float) -> list[str]:
    """Check that the examples fit the model's positions. Rotary positions go on beyond them, so get only a warning."""
    with_answer = longest_example(job, data.train)
    if with_answer > max(context_limit, data.train.longest):
        raise InputError(
            f"The longest prompt and its answer can have {with_answer:,} tokens, and the model has {context_limit:,} "
            "positions. Lower train.max_new_tokens, or data.seq_len.",
            "train.max_new_tokens",
        )
    seq_len = data_spec(job).seq_len
    longest = max(examples.longest for examples in (data.train, data.validation, data.test) if examples)
    if min(longest, seq_len) <= context_limit:
        return []
    problem = f"data.seq_len is {seq_len}, but the model has {context_limit} positions"
    if not getattr(config, "rope_parameters", None):
        raise InputError(f"{problem}. Set data.seq_len to {context_limit} or less.", "data.seq_len")
    return [f"{problem}. Longer rows are trained, but the export's config will still say {context_limit}."]


def unused_setting_warnings(train: Train) -> list[str]:
    """Return a warning for each key of `train` that is set, but that only another objective or optimizer reads."""
    objective_keys = {name: list(objective.settings_class.model_fields) for name, objective in OBJECTIVES.items()}
    optimizer_keys = {name: rule.settings for name, rule in OPTIMIZERS.items()}
    return _unread_keys(train, "objective", objective_keys) + _unread_keys(train, "optimizer", optimizer_keys)


def _unread_keys(train: Train, setting: str, keys_by_value: Mapping[str, Collection[str]]) -> list[str]:
    """Return a warning for each key that differs from its default and is read only under other values of `setting`."""
    defaults = Train()
    read_keys = keys_by_value[getattr(train, setting)]
    warnings: dict[str, str] = {}
    for value, keys in keys_by_value.items():
        for key in keys:
            if key not in read_keys and getattr(train, key) != getattr(defaults, key):
                warnings.setdefault(key, f"train.{key} has no effect without {setting}: {value}.")
    return list(warnings.values())


def model_warnings(spec: ModelSpec, sizes: ModelSizes) -> list[str]:
    """Return warnings about experts that quantizing or adapters do not reach, and about an adapter being merged."""
    experts = f"the experts, {sizes.expert_parameters / sizes.parameters:.0%} of the weights"
    warnings = []
    if spec.quantize and sizes.expert_parameters:
        warnings.append(f"model.quantize leaves {experts}, unquantized: bitsandbytes holds only linear layers.")
    if spec.lora and not spec.lora.targets and sizes.expert_parameters > sizes.adapted_expert_parameters:
        warnings.append(f"The adapters do not reach {experts}, which stay frozen.")
    if spec.lora and origin_of(spec).adapter and not continued_adapter(spec):
        warnings.append(
            f"The adapter {spec.pretrained} cannot go on with these settings, so it is merged into its base model, "
            "and new adapters are trained over that."
        )
    return warnings


def small_vocabulary_warnings(job: TrainingJob, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return a warning if the tokenizer that the job trains has come out with fewer tokens than it asks for."""
    wanted = job.model.own_tokenizer
    if not wanted or len(tokenizer) >= wanted.vocab_size:
        return []
    return [f"The text has only enough for {len(tokenizer):,} of model.tokenizer's {wanted.vocab_size:,} tokens."]


def emulated_precision_warnings(job: TrainingJob) -> list[str]:
    """Return a warning if the job asks for bf16, and will run on this machine's processor, which emulates it."""
    runs_on_this_processor = job.compute.launcher == "local" and not is_gpu_available()
    if runs_on_this_processor and job.train.precision == "bf16" and choose_precision("auto", CPU) != "bf16":
        return ["train.precision is bf16, which this processor emulates, many times slower. Set it to auto."]
    return []


def long_warmup_warnings(schedule: Schedule) -> list[str]:
    if schedule.warmup_steps <= schedule.steps:
        return []
    return [
        f"train.warmup takes {schedule.warmup_steps} steps and the run has {schedule.steps}, "
        "so the rate never reaches train.lr."
    ]
