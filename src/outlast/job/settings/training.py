"""The `model`, `data` and `train` sections of a job, with the settings of each objective."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from outlast.job.durations import Cadence, Duration, Span
from outlast.job.settings.columns import Columns, Encoding, Patterns
from outlast.job.settings.matches import Rewards
from outlast.job.settings.section import OneOrMore, Section, Texts, as_list

Deterministic = bool | Literal["auto"]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Lora(Section):
    """`model.lora`: the adapters that are trained in place of the model's own weights."""

    rank: PositiveInt = 8
    """The rank of each adapter."""
    alpha: PositiveFloat = 16
    """Adapters are scaled by alpha / rank."""
    targets: Texts | None = None
    """Names of the layers to adapt; each must match. By default linear layers and experts, but no router."""
    dropout: Fraction = 0
    """Dropout on each adapter's input."""
    dora: bool = False
    """Also learn a magnitude for each output (DoRA)."""
    layers: list[str] | None = None
    """The exact layers that have adapters, in place of `targets`. Leave it out: a run and its branches keep theirs."""
    tokens: list[str] | None = None
    """Tokens whose embeddings are trained too. By default those of the chat template that the model never learned."""


class OwnTokenizer(Section):
    """A BPE tokenizer that is trained on the job's data, for a model from scratch."""

    vocab_size: Annotated[int, Field(ge=260, le=2**18)]
    """The tokens in all: 256 bytes, three that mark chats and the end of a text, and those that are learned."""
    merges: Annotated[str, Field(pattern=r"^[0-9 ]*$")] | None = None
    """What was learned, as pairs of tokens' numbers. Leave it out: a run and its branches keep their own."""


def _tokenizer_name_or_section(value: object) -> str | OwnTokenizer:
    """Validate `model.tokenizer` as one of its two forms, so that an error is only about the form that was meant."""
    return value if isinstance(value, str) else OwnTokenizer.model_validate(value)


class Model(Section):
    """`model`: the model that the job starts from, and which of its weights are trained."""

    pretrained: str | None = None
    """A hub name, a folder with a model or a peft adapter, or a run folder (meaning its `hf` export)."""
    architecture: dict[str, Any] | None = None
    """To train from scratch: any transformers config, with `model_type`. `vocab_size` defaults to the tokenizer's."""
    tokenizer: Annotated[str | OwnTokenizer, pydantic.BeforeValidator(_tokenizer_name_or_section)] | None = None
    """`bytes`, a hub name, a folder, or `{vocab_size: 8192}` to train one. By default the pretrained model's, or
    `bytes` with `architecture`."""
    revision: str | None = None
    """A branch, tag or commit on the hub. A run stays on the commit that it began with."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen weights in 4 bits (QLoRA). Needs `lora`."""
    lora: Lora | None = None
    """Train adapters only. Leave out to train every weight."""
    add_tokens: Annotated[list[Annotated[str, Field(pattern=r"\S")]], OneOrMore] = []
    """Tokens to add to the tokenizer, if it lacks them. Their embeddings are trained, under LoRA too."""
    text_only: bool = False
    """Whether a model that also sees was loaded as `AutoModelForCausalLM` loads it, which for some families drops the
    vision tower. A run and its branches keep what they began with."""

    @property
    def own_tokenizer(self) -> OwnTokenizer | None:
        """The settings of the tokenizer that the job trains, or None if it trains none."""
        return self.tokenizer if isinstance(self.tokenizer, OwnTokenizer) else None

    @property
    def tokenizer_name(self) -> str | None:
        """The hub name or folder that the tokenizer is loaded from. None for `bytes` and for a trained one."""
        name = self.tokenizer or self.pretrained
        return name if isinstance(name, str) and name != "bytes" else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.own_tokenizer and self.pretrained:
            raise ValueError(
                "a pretrained model cannot use a new tokenizer. To give its own more tokens, use add_tokens"
            )
        if (self.pretrained is None) == (self.architecture is None):
            raise ValueError("give either pretrained (a hub name or folder) or architecture (to train from scratch)")
        if self.architecture is not None and "model_type" not in self.architecture:
            raise ValueError("architecture needs a model_type, such as qwen3 or llama")
        if self.lora and not self.pretrained:
            raise ValueError("lora adapts a pretrained model. Remove it to train from scratch")
        if self.quantize and not self.lora:
            raise ValueError("quantize freezes the weights, so it needs lora. To quantize a result, use exports")
        return self


# The arguments of `apply_chat_template`, and Jinja's own words.
_NOT_VARIABLES = (
    "self|conversations?|messages|tools|chat_template|add_generation_prompt|continue_final_message|tokenize|padding|"
    "truncation|max_length|return_.*|tokenizer_kwargs|(?i:true|false|none)"
)


def template_variables(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs`, or raise ValueError if one of its keys cannot name a variable of a chat template."""
    for name in kwargs:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or re.fullmatch(_NOT_VARIABLES, name):
            raise ValueError(f"{name[:40]!r} cannot be given to a chat template")
    return kwargs


def _check_stages(weight: float | dict[str, float]) -> float | dict[str, float]:
    """Return a source's weight. If it is given in stages, exactly one of them must begin at the start of the run."""
    if not isinstance(weight, dict):
        return weight
    beginnings = [Duration.parse(key) for key in weight]
    has_wrong_unit = any(beginning.unit in ("seconds", "flops") for beginning in beginnings)
    first_stages = [beginning for beginning in beginnings if not beginning.amount]
    if has_wrong_unit or len(first_stages) != 1:
        raise ValueError("stages begin at 0%, and are in %, steps, epochs, examples or tokens, as in {0%: 1, 80%: 4}")
    return weight


Weight = Annotated[
    Annotated[PositiveFloat, pydantic.Tag("one")] | Annotated[dict[str, NonNegativeFloat], pydantic.Tag("stages")],
    pydantic.Discriminator(lambda weight: "stages" if isinstance(weight, dict) else "one"),
    pydantic.AfterValidator(_check_stages),
]


class Source(Section):
    """One entry of `data.train`."""

    path: str
    """A file, folder, glob, `s3://` URL or Hugging Face dataset (`NAME`, `NAME:SPLIT` or `NAME:CONFIG:SPLIT`)."""
    weight: Weight | None = None
    """This source's share of the examples, relative to the others; or its shares from points of the run onwards, as in
    `{0%: 1, 80%: 4}`. With no weights, each example is used equally."""
    columns: Columns | None = None
    """Replaces `data.columns` for this source."""
    format: Patterns | None = None
    """Replaces `data.format` for this source."""
    encoding: Encoding | None = None
    """Replaces `data.encoding` for this source."""

    @property
    def stages(self) -> list[tuple[Duration, float]]:
        """Each of the source's weights, with the point of the run at which it begins. The first is at the start."""
        weights = self.weight if isinstance(self.weight, dict) else {"0%": self.weight or 1}
        stages = [(Duration.parse(beginning), weight) for beginning, weight in weights.items()]
        return sorted(stages, key=lambda stage: stage[0].amount)


def _as_sources(value: object) -> list[object]:
    """Expand the short forms of `data.train`: one entry stands for a list, and a path for `{path: ...}`."""
    return [{"path": item} if isinstance(item, str) else item for item in as_list(value)]


def _percent_as_share(value: object) -> object:
    """Turn text such as `5%` into 0.05, and leave any other value as it is."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)? ?%", value):
        return float(value[:-1]) / 100
    return value


ShareOrFiles = Annotated[Fraction | Annotated[list[str], OneOrMore] | None, pydantic.BeforeValidator(_percent_as_share)]
SplitName = Literal["validation", "test"]
Gaps = Annotated[str, Field(pattern=r"^([0-9]{1,18}( [0-9]{1,18})*)?$")]


class Split(Section):
    """One entry of `data.split`: which rows of a source are held out of training, and which are scored."""

    content: str
    """A hash of the source that this split is of."""
    share: Fraction | None = 0
    """The `data.validation` that it was chosen for."""
    withheld: Gaps = ""
    """The rows or windows that are not trained on, as the gaps between their numbers."""
    scored: Gaps = ""
    """The rows or windows that validation scores, in the same form."""
    test_share: Fraction = 0
    """The share of `data.test` that it was chosen for."""
    tested: Gaps = ""
    """The rows or windows that the test scores, in the same form."""
    window: NonNegativeInt = 0
    """The tokens in each of those windows, or 0 for rows."""


class Data(Section):
    """`data`: the rows to train, validate and test on, and how they become tokens."""

    train: Annotated[list[Source], pydantic.BeforeValidator(_as_sources)] = []
    """One path, or a list of paths or of `{path, weight}`. Without it the job only evaluates and exports."""
    validation: ShareOrFiles = None
    """A share of `train` to hold out, or its own files. By default 2% of the rows, at most 500; 0 turns it off."""
    test: ShareOrFiles = None
    """A further share of `train`, or its own files, for [the score to quote](sampling.md#test-rows). Nothing is trained
    on these rows, or chosen by them."""
    stratify: bool = False
    """The answers are labels: hold out each share of every label's rows, so that every part has every label."""
    columns: Columns = {}
    """Our field names mapped to yours, as in `{prompt: question, completion: answer}`."""
    format: Patterns = {}
    """Our fields built from your columns, as in `{prompt: "Ticket: {subject}", completion: "{label}"}`."""
    ignore: Texts = []
    """Columns whose names have a meaning in some format, such as `label` or `image`, and another in your file."""
    header: Texts = []
    """The names of the columns of a table that has no header."""
    spellings: Texts = []
    """Labels as they are to be learned: an answer is read as one if only case, spacing or a full stop differs."""
    encoding: Encoding = "utf-8"
    """The encoding of text files, by any of Python's names, such as `cp1252`, `utf-16` or `shift_jis`."""
    system: str | None = None
    """The system prompt of rows that have none. Evals, `chat` and the exported template use it too."""
    template_kwargs: Annotated[dict[str, JsonValue], pydantic.AfterValidator(template_variables)] = {}
    """The chat template's variables, such as `{enable_thinking: false}`. A row's `chat_template_kwargs` win."""
    seq_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in an example. By default that of the longest conversation, up to the model's context and what
    memory holds."""
    window: Annotated[int, Field(ge=2)] | None = None
    """The tokens in a window of running text. By default `seq_len` if that is given, and else 2,048, or 512 from
    scratch."""
    truncate: Literal["turns", "prompt"] = "turns"
    """What a conversation that is longer than `seq_len` loses: its later turns, or the middle of its prompt.

    A pair loses no turns, so under `turns` one that is too long is left out."""
    shuffle: bool = True
    """Take the examples in a new seeded order each epoch."""
    chat_template: str | None = None
    """A Jinja file, or `none` to join text as written. By default the tokenizer's."""
    on_bad_row: Literal["error", "skip"] = "error"
    """Whether a bad row stops the job, or is counted, listed and left out."""
    skip_steps: NonNegativeInt = 0
    """Pass over this many steps' worth of examples at the start of the run; with `--from`, at the branch."""
    split: list[Split] | None = None
    """What is held out of each source of `train`, and scored of each file of `validation` and `test`. Leave it out: a
    run chooses it once, and keeps it."""

    def files_of(self, split: SplitName) -> list[str]:
        """Return the paths that `validation` or `test` names, or an empty list if that setting is a share."""
        value = getattr(self, split)
        return value if isinstance(value, list) else []

    def share_of(self, split: SplitName) -> float | None:
        """Return the share of `train` that is held out as `split`: 0 for files, and None for validation's default."""
        value = self.validation if split == "validation" else self.test or 0
        return 0 if isinstance(value, list) else value

    def paths_behind(self, split: SplitName) -> list[str]:
        """Return the paths that the rows of `split` come from, which are those of `train` if a share is held out."""
        return self.files_of(split) or [source.path for source in self.train]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.share_of("validation") or 0) + (self.share_of("test") or 0) >= 1:
            raise ValueError("validation and test together leave nothing to train on. Give them smaller shares")
        if self.share_of("test") and not self.train:
            raise ValueError("test is a share of train, and there is no train. Give test its own file")
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give a weight to every source of train, or to none")
        if self.train and not any(source.stages[0][1] for source in self.train):
            raise ValueError("every source of train has a weight of 0 at the start. Give one of them more")
        _refuse_field_in_both(self.columns, self.format)
        for source in self.train:
            _refuse_field_in_both(source.columns or {}, source.format or {})
        return self


def _refuse_field_in_both(columns: Columns, formats: Patterns) -> None:
    for name in columns:
        if name in formats:
            raise ValueError(f"{name} is in both columns and format. Keep one")


class LoopSettings(Section):
    """The keys of `train` that every objective has."""

    objective: Literal["next_token", "dpo", "distill", "grpo"] | None = None
    """By default `dpo` for preference rows, `distill` with a teacher, `grpo` with rewards, and else `next_token`."""
    duration: Cadence | None = None
    """How long to train: `2epochs`, `500steps`, `1e5examples`, `3e8tokens`, `1e15flops` or `45min`. By default set
    from the data."""
    batch_size: PositiveInt | None = None
    """Examples (for running text, windows) in one optimizer step, over all ranks. By default set from the data."""
    lr: PositiveFloat | Literal["auto"] | None = None
    """The peak learning rate. By default set from the objective and from which weights are trained. `auto`
    [tries a few rates](training.md#finding-the-learning-rate) around that default."""
    lr_multiplier: PositiveFloat | None = None
    """A factor on the default learning rate. A number in `lr` is used as it is."""
    precision: Precision = "auto"
    """What matmuls are computed in. Trained weights, their gradients and optimizer state are always fp32."""
    optimizer: Literal["adamw", "muon", "sgd", "auto"] = "adamw"
    """`muon` takes the hidden matrices, and leaves the other weights to AdamW. A job from scratch that names neither
    `betas` nor `eps` gets `auto`: the run's own if it has begun, and else `muon`."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    momentum: Fraction = 0
    """SGD's momentum."""
    weight_decay: NonNegativeFloat = 0.01
    """Weight decay, on matrices only."""
    clip_norm: NonNegativeFloat | None = 1.0
    """The largest gradient norm; 0 or null turns clipping off."""
    warmup: Span = Duration(0.05, "share")
    """How long the rate rises from zero."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The rate after warm-up. `wsd` holds it, then lowers it linearly over the last fifth."""
    final_lr_ratio: Share = 0.1
    """The last step's rate as a share of `lr`."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one forward pass. It changes speed and memory, never the examples of a step or their weights."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Compute activations again in the backward pass. `auto` does so when memory needs it."""
    kernels: Literal["auto", "plain"] = "auto"
    """`plain` runs the model's own forward pass, in place of a faster [backend](../design/kernels.md)."""
    deterministic: Deterministic = "auto"
    """On CUDA, use only [kernels that repeat bit for bit](gpus.md#determinism). If an operation has none, `auto` warns
    and lets it run, and `true` fails."""
    on_spike: Literal["ignore", "replay"] = "ignore"
    """`replay` [finds the cause of a spike](training.md#loss-spikes) in the loss or the gradient, and goes round it."""


class NextTokenSettings(Section):
    """The `next_token` objective has no keys of its own."""


class DpoSettings(Section):
    """The keys of `train` that the `dpo` objective reads."""

    beta: NonNegativeFloat = 0.1
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0
    """DPO: the share of preferences taken to be wrong."""


class DistillSettings(Section):
    """The keys of `train` that the `distill` objective reads."""

    teacher: str | None = None
    """Distillation: the teacher's hub name or folder."""
    kd_ratio: Share = 0.5
    """Distillation: the loss is (1 - kd_ratio) x cross-entropy + kd_ratio x forward KL."""
    temperature: PositiveFloat = 1


class RolloutSettings(Section):
    """The keys of `train` that say how answers are sampled and rewarded."""

    rewards: Rewards = []
    """GRPO: what each sampled answer is scored by. Their weighted sum is its reward."""
    generations: Annotated[int, Field(ge=2)] = 8
    """GRPO: the samples for each prompt. `batch_size` counts prompts."""
    max_new_tokens: PositiveInt = 256
    """GRPO: the longest answer."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """GRPO: sample only from the likeliest tokens that make up this share."""
    top_k: PositiveInt | None = None
    """GRPO: sample only from this many of the likeliest tokens."""
    skip_truncated: bool = False
    """GRPO: leave answers that reach `max_new_tokens` out of the loss. Their rewards still count in their group."""
    temperature: PositiveFloat = 1


class GrpoSettings(RolloutSettings):
    """The keys of `train` that the `grpo` objective reads."""

    beta: NonNegativeFloat = 0


class Train(GrpoSettings, DistillSettings, DpoSettings, NextTokenSettings, LoopSettings):
    """`train`: the loop's keys and those of every objective, side by side. The last base's keys are listed first."""

    # Two objectives share each of these keys, so their one description stands here.
    beta: NonNegativeFloat = 0.1
    """DPO and GRPO: how strongly the model is held to its starting point. With rewards it is 0 by default."""
    temperature: PositiveFloat = 1
    """Distillation: divides both models' logits in the KL term, which is then multiplied by its square. GRPO: of the
    samples."""

    @model_validator(mode="before")
    @classmethod
    def _no_kl_by_default(cls, given: object) -> object:
        """Make `beta` default to 0 in a job with rewards, which then needs no reference model."""
        if isinstance(given, dict) and given.get("rewards"):
            return {"beta": 0.0} | given
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.duration and self.duration.unit == "share":
            raise ValueError("duration cannot be a share of itself. Give steps, epochs, examples, tokens or a time")
        if self.objective and (self.objective == "distill") != (self.teacher is not None):
            raise ValueError("objective: distill needs a teacher, and no other objective takes one")
        rewards_mismatch = self.objective is not None and (self.objective == "grpo") != bool(self.rewards)
        if rewards_mismatch or (self.rewards and self.teacher):
            raise ValueError("objective: grpo needs rewards, and no other objective takes them")
        if not self.beta and not self.rewards:
            raise ValueError("beta must be above 0, except with rewards")
        if self.rewards and any(span and span.unit in ("tokens", "flops") for span in (self.duration, self.warmup)):
            raise ValueError("how many tokens will be generated is not known. Give steps, epochs, examples or a time")
        return self
