"""The facts that set-up and the ranks record about a run.

A user's loop records its own facts in the same journal entries, and they are kept from taking outlast's names.
"""

from dataclasses import dataclass, field, fields

from outlast.runs.journal.fallbacks import Fallback
from outlast.storage.records import Json, Message


@dataclass(frozen=True)
class RunMetadata(Message):
    """The recorded facts that outlast acts on. The field names are a stored format."""

    content: dict[str, str] = field(default_factory=dict)
    """Hashes of the data, tokenizer and model."""
    sources: list[Json] = field(default_factory=list)
    """For each source of training data, the hash of its tokens and the date that its chat template saw."""
    trained_prompts: str | None = None
    """The hash of the file that lists the prompts which this run and its ancestors train on."""
    evals_of_trained_rows: list[str] = field(default_factory=list)
    """The evals whose own files hold prompts that are trained on. Their scores never stand for the run."""
    first_examples: int | None = None
    """The number of examples from which the run's defaults were chosen, if the run now has another number."""
    flops_per_token: int | None = None
    converses: bool = True
    """Whether the model is prompted through a chat template."""
    steps: int | None = None
    """The number of steps that the whole run will take."""
    prepare_seconds: float = 0
    """How long set-up took before the first attempt."""
    step_seconds: float | None = None
    lr_search: Json | None = None
    """What `train.lr: auto` found: the chosen `lr`, the `steps` of a trial, and the `lr` and `loss` of all `trials`."""
    tuned_for: str | None = None
    """The device, precision and parallelism for which the recorded execution plan was chosen."""
    evals_fit: bool | None = None
    """Whether an eval is expected to fit in memory beside the ranks."""
    takes_turns: bool = False
    """Whether memory has run out with an eval beside the ranks, so that they must take turns whatever was expected."""
    expected_memory: int = 0
    """The bytes that one rank is expected to need."""
    rollout_batch_limits: list[list[int]] = field(default_factory=list)
    """For each time that generating ran out of memory: the step, and the most answers in a batch from then on."""
    scoring_memory: int = 0
    """The bytes that a worker is expected to need in order to score a checkpoint of the built-in loop."""
    matrix_rate: float | None = None
    """The peak FLOP/s of one rank, of which MFU is a share."""
    precision: str | None = None
    threads: int | None = None
    ranks: int | None = None
    replay_until: int | None = None
    """In the scratch run of `verify --replay`: the step at which to save and end."""
    trainers_start: str | None = None
    """The model that a `Trainer` starts from, or empty from scratch. If set, each checkpoint describes its model."""
    trainers_rows_per_step: int | None = None
    """The rows in one step of a `Trainer`, over all ranks. Its place in the data is a multiple of this."""
    fallbacks: dict[str, list[Fallback]] = field(default_factory=dict)
    """What each part of the run goes on without. The parts are `training`, `eval/<name>` and `export/<name>`."""

    def fallbacks_of(self, part: str) -> list[Fallback]:
        """Return what one part of the run goes on without."""
        return self.fallbacks.get(part, [])


# While these facts stay the same, a resumed run repeats the bits of an undisturbed one.
EXACT_RESUME_FACTS = (
    *("precision", "micro_batch_tokens", "activation_checkpointing", "kernels", "matmuls", "gpu_kernels"),
    *("parallelism", "shard_ranks", "mixed_precision", "reduces_once"),
    *("threads", "ranks", "processor", "packages"),
)
# Facts that outlast records for `status`, and does not act on.
_ONLY_SHOWN = (
    *("model_type", "model_revision", "parameters", "trained_parameters", "examples", "epoch_examples", "tokens"),
    *("pinned_memory", "rollout_memory", "hardware", "peak_memory", "phases", "warning", "parent_order"),
)
# `evals_fit` is not reserved, because a user's loop may record it for the supervisor to act on.
RESERVED_NAMES = {*(fact.name for fact in fields(RunMetadata)), *EXACT_RESUME_FACTS, *_ONLY_SHOWN} - {"evals_fit"}
SPIKE_PREFIX = "spike."
"""The prefix of the numbered facts in which the built-in loop records its decisions about loss spikes."""
SPIKE_REPLAY = "replay"
"""The fact in which the built-in loop describes the replay of a spike, for its own next attempt to read."""
_LOOP_PREFIX = "loop."


def as_journalled(facts: Json) -> Json:
    """Return a user's facts under the names by which they are journalled: a reserved name gets the prefix `loop.`.

    A name that already has the prefix gets it again, so that `as_seen_by_loop` can undo this.
    """
    journalled = {}
    for name, value in facts.items():
        needs_prefix = name in RESERVED_NAMES or name.startswith(_LOOP_PREFIX)
        journalled[_LOOP_PREFIX + name if needs_prefix else name] = value
    return journalled


def as_seen_by_loop(journalled: Json) -> Json:
    """Return journalled facts under the names that the loop gave them. Where outlast uses a name too, the loop wins."""
    facts = {name: value for name, value in journalled.items() if not name.startswith(_LOOP_PREFIX)}
    for name, value in journalled.items():
        if name.startswith(_LOOP_PREFIX):
            facts[name.removeprefix(_LOOP_PREFIX)] = value
    return facts
