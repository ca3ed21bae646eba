"""What set-up and the ranks find out about a run. A loop's own facts share the journal, and never take these names."""

from dataclasses import dataclass, field, fields

from outlast.storage.records import Json, Message


@dataclass(frozen=True)
class RunMetadata(Message):
    content: dict[str, str] = field(default_factory=dict)
    sources: list[Json] = field(default_factory=list)
    trained_prompts: str | None = None
    """The hash of the file that lists the prompts which this run and its ancestors train on."""
    first_examples: int | None = None
    """The examples from which the run's defaults were chosen, if it has another number now."""
    flops_per_token: int | None = None
    converses: bool = True
    steps: int | None = None
    prepare_seconds: float = 0
    step_seconds: float | None = None
    tuned_for: str | None = None
    evals_fit: bool | None = None
    takes_turns: bool = False
    """Memory has run out with an eval beside the ranks, whatever was expected."""
    expected_memory: int = 0
    matrix_rate: float | None = None
    """The peak FLOP/s of one rank, of which MFU is a share."""
    precision: str | None = None
    threads: int | None = None
    ranks: int | None = None
    replay_until: int | None = None
    """In the scratch run of `verify --replay`: the step at which to save and end."""
    trainers_start: str | None = None
    """The model that a `Trainer` starts from; empty from scratch. With it, each checkpoint describes its model."""


# While these stay as they are, a resumed run repeats the bits of an undisturbed one.
EXACTNESS = (
    *("precision", "micro_batch_tokens", "activation_checkpointing", "kernels", "matmuls", "gpu_kernels"),
    *("parallelism", "shard_ranks", "mixed_precision", "reduces_once"),
    *("threads", "ranks", "processor", "packages"),
)
_ONLY_SHOWN = (
    *("model_type", "model_revision", "parameters", "trained_parameters", "examples", "epoch_examples", "tokens"),
    *("pinned_memory", "hardware", "peak_memory", "phases", "warning", "parent_order"),
)
# By `evals_fit` a loop may speak to the supervisor.
OURS = {*(each.name for each in fields(RunMetadata)), *EXACTNESS, *_ONLY_SHOWN} - {"evals_fit"}
SPIKE = "spike."
"""With a number, the name of a decision of the built-in loop about a spike."""
_LOOP = "loop."


def as_journalled(facts: Json) -> Json:
    """A loop's facts, under names that are not ours."""
    return {_LOOP + name if name in OURS or name.startswith(_LOOP) else name: value for name, value in facts.items()}


def as_seen_by_loop(journalled: Json) -> Json:
    """Under a name that both use, a loop finds its own."""
    own = {name.removeprefix(_LOOP): value for name, value in journalled.items() if name.startswith(_LOOP)}
    return {name: value for name, value in journalled.items() if not name.startswith(_LOOP)} | own
