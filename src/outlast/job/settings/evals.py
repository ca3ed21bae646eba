"""The `evals`, `best` and `exports` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from outlast.job.durations import Cadence, Duration, Time
from outlast.job.settings.matches import Match, Rewards
from outlast.job.settings.section import Name, OneOrMore, Section, Texts
from outlast.job.settings.training import Precision


class EvalCompute(Section):
    gpus: NonNegativeInt = 0
    """GPUs for one eval."""
    cpus: PositiveInt = 1
    """Cores for one eval."""
    partition: str | None = None
    """Slurm: the partition."""
    priority: str | int | None = None
    """Slurm: a QOS by name, or a number for `--nice`."""
    image: str | None = None
    """The container image (Kubernetes, Ray, or Slurm with Pyxis)."""


class Eval(Section):
    every: Cadence | None = None
    """The cadence; each time forces a checkpoint. Without it, the eval runs on the last checkpoint."""
    limit: PositiveInt | None = None
    """Score only this many rows: the first, or for `generate` an even spread of the validation rows."""
    batch_size: PositiveInt | None = None
    """Rows in one forward pass. It changes speed and memory, not the score."""
    precision: Precision = "auto"
    """What matmuls are computed in. `auto` is fp32 if `train.precision` is, and else chosen for the device."""
    baseline: bool = True
    """Also score the pretrained model, as step 0."""
    timeout: Time = Duration(7200, "seconds")
    """The longest that one try may run."""
    compute: EvalCompute | None = None
    """Resources of its own, so that it runs beside training: as a Slurm job, a Kubernetes Job or a Ray task."""


class LossEval(Eval):
    type: Literal["loss"]
    """Loss and perplexity over the learned tokens."""
    data: dict[Name, str] | Texts | None = None
    """Files to score, or `{name: file}`; several are scored together and one by one. By default the validation rows."""


class IclTask(Section):
    """An entry of llm-foundry's `icl_tasks`, under its own names."""

    dataset_uri: str
    """The task's JSON Lines file."""
    icl_task_type: Literal["language_modeling", "multiple_choice", "schema", "generation_task_with_answers"]
    """How rows are scored."""
    label: str | None = None
    """The task's name in a file of tasks. In a job file the eval's name is used."""
    num_fewshot: Annotated[list[NonNegativeInt], OneOrMore, Field(min_length=1)] = [0]
    """Numbers of examples in the prompt; one score for each."""
    prompt_string: str = ""
    """Text at the start of every prompt."""
    example_delimiter: str = "\n"
    """Text between examples."""
    continuation_delimiter: str = " "
    """Text between a context and its answer."""
    question_prelimiter: str = ""
    """Text before each context."""
    strip_dataset: bool = True
    """Strip white space from both ends of each field, and from the end of the prompt."""
    fewshot_random_seed: int = 1234
    """Seeds the choice of examples."""
    has_categories: bool = False
    """Also score each value of the rows' `category` by itself."""
    batch_size: PositiveInt | None = None
    """Rows in one forward pass. It changes speed and memory, not the score."""
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    """Longer prompts lose their start. By default the model's limit."""
    cot_delimiter: str = ""
    """Generation: text between the chain of thought and the answer."""
    early_stopping_criteria: list[Annotated[str, Field(min_length=1)]] = []
    """Generation: strings that end the output."""
    do_normalization: bool = True
    """Generation: compare without case, punctuation, articles or repeated spaces."""
    generation_kwargs: dict[str, Any] = {}
    """Generation: settings of transformers' `GenerationConfig`. By default greedy, as long as the longest answer."""
    metric_names: list[str] = []
    """Accepted so that llm-foundry's tasks load as they are. The task's type decides the metrics."""


class IclEval(IclTask, Eval):
    type: Literal["icl"]
    """One of llm-foundry's in-context-learning tasks."""


class GauntletEval(Eval):
    type: Literal["gauntlet"]
    """A file of in-context-learning tasks, with weighted categories over them. `icl` with `tasks` means the same."""
    tasks: str
    """A YAML file with `icl_tasks`."""
    gauntlet: str | None = None
    """A YAML file with `eval_gauntlet`. By default that section of `tasks`, if it has one."""
    data_root: str | None = None
    """Where each `dataset_uri`, or else its file name, is looked for. By default beside `tasks`, then the job file."""


class GenerateEval(Eval):
    type: Literal["generate"]
    """Answers to held-out rows, through the chat template."""
    data: Texts | None = None
    """Files of rows. By default the validation rows."""
    prompts: Texts | None = None
    """Prompts written out here in place of `data`. Their answers are stored and not scored."""
    match: Match | None = None
    """[How answers are scored](evals.md#generate). By default `exact` if any row has an answer."""
    max_new_tokens: PositiveInt | None = None
    """The longest output. By default 256, or more if the rows' own replies need more to match."""
    rewards: Rewards = []
    """Scores the answers by these too, as `train.rewards` does. Then there is no `match` unless it is named."""
    samples: PositiveInt = 1
    """Answers to each row. Each metric is their mean, and `pass@N` is the share of rows with a right one."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. By default 0 for one sample, and 1 for several."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Sample only from the likeliest tokens that make up this share."""
    top_k: PositiveInt | None = None
    """Sample only from this many of the likeliest tokens."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.prompts and self.data:
            raise ValueError("give data or prompts, not both")
        return self


class HarnessEval(Eval):
    type: Literal["harness"]
    """Tasks of lm-evaluation-harness (the `harness` extra)."""
    tasks: Annotated[Texts, Field(min_length=1)]
    """Names of tasks, groups or tags, or local YAML files."""
    num_fewshot: NonNegativeInt | None = None
    """Examples in each prompt. By default each task's own number."""
    chat_template: bool = False
    """Put each prompt through the chat template, with its examples as earlier turns."""


class PythonEval(Eval):
    type: Literal["python"]
    """Calls `function(checkpoint, params)`, which returns a dict of numbers."""
    function: str
    """`file.py:name` or `module:name`."""
    params: dict[str, Any] = {}
    """Laid over the job's `params` for this eval."""


class CommandEval(Eval):
    type: Literal["command"]
    """Runs a program, whose last line of output is a JSON object of numbers."""
    argv: Annotated[list[str], Field(min_length=1)]
    """The program and its arguments, run in the job file's folder. `{checkpoint}` and `{step}` are filled in."""


def _file_of_tasks(given: Any) -> Any:
    if isinstance(given, dict) and given.get("type") == "icl" and "tasks" in given:
        return given | {"type": "gauntlet"}
    return given


ModelEval = LossEval | IclEval | GauntletEval | GenerateEval | HarnessEval
AnyEval = Annotated[ModelEval | PythonEval | CommandEval, Field(discriminator="type"), BeforeValidator(_file_of_tasks)]


class Best(Section):
    metric: str
    """`<eval>/<metric>`, or a metric that the loop reports."""
    mode: Literal["min", "max"] | None = None
    """Whether lower or higher is better. By default the metric's own direction; required where that is unknown."""
    patience: PositiveInt | None = None
    """End training after this many scores in a row that are not the best."""


class MaxDrop(Section):
    metric: str
    """`<eval>/<metric>`."""
    relative: NonNegativeFloat
    """How much worse than the checkpoint the export may score: 0.01 is 1%."""


GROUPED_FORMATS = ("int4", "w4a8")
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "f16": "fp16", "float32": "fp32", "f32": "fp32"}
Dtype = Annotated[Literal["bf16", "fp16", "fp32"], BeforeValidator(lambda name: _DTYPES.get(str(name), name))]
Quantization = Annotated[Literal["q8_0", "q4_0", "q4_1", "bf16", "f16"], BeforeValidator(lambda it: str(it).lower())]


class Export(Section):
    format: Literal["hf", "adapter", "int8", "int4", "fp8", "w4a8", "gguf"] = "hf"
    """What to write."""
    dtype: Dtype | None = None
    """`hf`: the type of the weights. By default the one that training computed in."""
    quantization: Quantization | None = None
    """`gguf`: the type of the weights. By default `q8_0`."""
    group_size: PositiveInt | None = None
    """`int4` and `w4a8`: the weights that share a scale. By default 32, or less if a layer's width needs it."""
    calibration: str | None = None
    """4 bits: a file of rows to round the weights for, or `none` for plain rounding. By default the training rows."""
    max_drop: MaxDrop | None = None
    """Fail the export if it lost more than this."""
    timeout: Time = Duration(14400, "seconds")
    """The longest that one try, scoring included, may run."""

    @property
    def has_4_bits(self) -> bool:
        return self.format in GROUPED_FORMATS or self.quantization in ("q4_0", "q4_1")

    @model_validator(mode="after")
    def _settings_of_its_format(self) -> Self:
        if self.group_size and self.format not in GROUPED_FORMATS:
            raise ValueError(f"{self.format} has no groups. Remove group_size, or use int4 or w4a8")
        for key, format in (("dtype", "hf"), ("quantization", "gguf")):
            if getattr(self, key) and self.format != format:
                raise ValueError(f"{key} is for format: {format}. Remove it, or use that format")
        if self.calibration not in (None, "none") and not self.has_4_bits:
            raise ValueError("only 4 bits are calibrated. Remove calibration, or use int4, w4a8, q4_0 or q4_1")
        return self
