"""The `evals`, `best` and `exports` sections."""

import warnings
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from outlast.job.durations import Cadence, Duration, Time
from outlast.job.settings.matches import Match, Rewards
from outlast.job.settings.schemas import Schema
from outlast.job.settings.section import Name, OneOrMore, Section, Texts
from outlast.job.settings.training import Precision, SplitName


class EvalCompute(Section):
    """The resources of an eval that runs away from the training ranks."""

    gpus: NonNegativeInt = 0
    """The number of GPUs that the eval gets."""
    cpus: PositiveInt = 1
    """The number of cores that the eval gets."""
    partition: str | None = None
    """The Slurm partition to submit the eval to."""
    priority: str | int | None = None
    """On Slurm, the name of a quality of service, or a number for `--nice`."""
    image: str | None = None
    """The container image to run the eval in, on Kubernetes, on Ray, or on Slurm with Pyxis."""


class Eval(Section):
    """The settings that evals of every type have."""

    every: Cadence | None = None
    """How often to run the eval. Each time saves a checkpoint. Without this, the eval runs when training ends."""
    limit: PositiveInt | None = None
    """Score only this many rows. They are the first ones, but `generate` takes held-out rows at even intervals."""
    batch_size: PositiveInt | None = None
    """The number of rows in one forward pass. It changes speed and memory, but not the score."""
    precision: Precision = "auto"
    """The precision of matmuls. `auto` is fp32 if `train.precision` is fp32, and otherwise suits the device."""
    baseline: bool = True
    """Whether to score the pretrained model too, as step 0."""
    timeout: Time = Duration(7200, "seconds")
    """The longest time that one try of the eval may take."""
    compute: EvalCompute | None = None
    """Gives the eval its own resources, so that it runs beside training as a Slurm job, Kubernetes Job or Ray task."""

    @property
    def on_test_rows(self) -> bool:
        """Whether the eval scores the rows of `data.test`."""
        return False


class HeldOutEval(Eval):
    """The settings of the evals that score the job's own held-out rows, unless they are given others."""

    split: SplitName = "validation"
    """Which held-out rows to score. With `data.test`, every eval of the validation rows gets a twin that has `test`."""

    @property
    def on_test_rows(self) -> bool:
        return self.split == "test"

    @property
    def has_own_rows(self) -> bool:
        """Whether the eval names what it scores, in place of the job's held-out rows."""
        return bool(getattr(self, "data", None) or getattr(self, "prompts", None))

    @model_validator(mode="after")
    def _check_test_rows(self) -> Self:
        if self.on_test_rows and self.has_own_rows:
            raise ValueError("split: test scores the rows of data.test. Remove it, or remove this eval's own rows")
        if self.on_test_rows and self.every:
            raise ValueError("test rows are scored only when training has ended. Remove every")
        return self


class LossEval(HeldOutEval):
    type: Literal["loss"]
    """Measures the loss and perplexity of the tokens that training would learn from."""
    data: dict[Name, str] | Texts | None = None
    """The files to score, as a list or as `{name: file}`. Several files are scored both together and one by one. The
    default is the validation rows."""


class IclTask(Section):
    """An entry of llm-foundry's `icl_tasks`, with the keys that llm-foundry gives it."""

    dataset_uri: str
    """The JSON Lines file that holds the task's rows."""
    icl_task_type: Literal["language_modeling", "multiple_choice", "schema", "generation_task_with_answers"]
    """The kind of task, which decides how rows are scored."""
    label: str | None = None
    """The task's name in a file of tasks. In a job file, the eval's name is used instead."""
    num_fewshot: Annotated[list[NonNegativeInt], OneOrMore, Field(min_length=1)] = [0]
    """How many solved examples to put in each prompt. A list gives one score for each number."""
    prompt_string: str = ""
    """The text at the start of every prompt."""
    example_delimiter: str = "\n"
    """The text between two examples."""
    continuation_delimiter: str = " "
    """The text between a context and its answer."""
    question_prelimiter: str = ""
    """The text before each context."""
    strip_dataset: bool = True
    """Whether to strip white space from both ends of each field, and from the end of the prompt."""
    fewshot_random_seed: int = 1234
    """The seed for choosing the solved examples."""
    has_categories: bool = False
    """Whether to give a further score for each value of the rows' `category`."""
    batch_size: PositiveInt | None = None
    """The number of rows in one forward pass. It changes speed and memory, but not the score."""
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    """A prompt with more tokens than this loses its start. The default is the model's limit."""
    cot_delimiter: str = ""
    """In a generation task, the text between the chain of thought and the answer."""
    early_stopping_criteria: list[Annotated[str, Field(min_length=1)]] = []
    """In a generation task, the strings that end the output."""
    do_normalization: bool = True
    """In a generation task, whether to ignore case, punctuation, articles and repeated spaces when comparing."""
    generation_kwargs: dict[str, Any] = {}
    """In a generation task, settings of transformers' `GenerationConfig`. By default decoding is greedy, and the output
    may be as long as the longest answer."""
    metric_names: list[str] = []
    """This is accepted only so that llm-foundry's tasks load as they are. The task's type decides the metrics."""


class IclEval(IclTask, Eval):
    type: Literal["icl"]
    """Runs one of llm-foundry's in-context-learning tasks."""


class GauntletEval(Eval):
    type: Literal["gauntlet"]
    """Runs a file of in-context-learning tasks, and averages them in weighted categories. An eval of type `icl` that
    has `tasks` means the same."""
    tasks: str
    """The YAML file that lists the tasks under `icl_tasks`."""
    gauntlet: str | None = None
    """The YAML file that defines the categories under `eval_gauntlet`. The default is the `tasks` file, if it does."""
    data_root: str | None = None
    """The folder in which to look for each `dataset_uri`, or else for its file name. The default is the folder of
    `tasks`, and then that of the job file."""


with warnings.catch_warnings():
    # The setting takes the name of a method that pydantic has deprecated.
    warnings.filterwarnings("ignore", 'Field name "schema"')

    class _EvalWithSchema(HeldOutEval):
        schema: Schema | None = None  # type: ignore[assignment]
        """A [JSON schema](schemas.md), as a mapping or the path of a file. The model may then write only JSON that
        fits it, in this eval and in `predict` and `chat`."""


class GenerateEval(_EvalWithSchema):
    type: Literal["generate"]
    """Lets the model answer held-out rows through the chat template, and scores the answers."""
    data: Texts | None = None
    """The files of rows to answer. The default is the validation rows."""
    prompts: Texts | None = None
    """Prompts to answer in place of `data`. Their answers are stored, but not scored."""
    match: Match | None = None
    """[How answers are scored](matches.md). If any row has an answer, the default is `exact`, or with a `schema`
    `json`."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in an answer. The default is 256, or more if the rows' own replies are longer."""
    rewards: Rewards = []
    """Rewards to score the answers by, written as in `train.rewards`. With these, `match` has no default."""
    samples: PositiveInt = 1
    """The number of answers to each row. Each metric is their mean, and `pass@N` is the share of rows that get at least
    one right answer."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature, where 0 is greedy. The default is 0 for one sample, and 1 for several."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Sample only from the likeliest tokens whose probabilities add up to this share."""
    top_k: PositiveInt | None = None
    """Sample only from this many of the likeliest tokens."""

    @model_validator(mode="after")
    def _check_data_or_prompts(self) -> Self:
        if self.prompts and self.data:
            raise ValueError("give data or prompts, not both")
        return self

    @model_validator(mode="after")
    def _check_schema_suits_match(self) -> Self:
        if self.schema and self.match == "label":
            raise ValueError("a label is no JSON, so match: label takes no schema. Remove schema, or use match: json")
        return self


class DriftEval(Eval):
    type: Literal["drift"]
    """Measures how far the model has moved from its start on general questions, and stores a few of its answers."""
    prompts: Texts | None = None
    """Your own questions, in place of the 24 that come with outlast."""
    baseline: bool = False
    """Whether to score the pretrained model too, which cannot differ from itself."""


class HarnessEval(Eval):
    type: Literal["harness"]
    """Runs tasks of lm-evaluation-harness, which needs the `harness` extra."""
    tasks: Annotated[Texts, Field(min_length=1)]
    """The names of tasks, groups or tags, or the paths of YAML files that define tasks."""
    num_fewshot: NonNegativeInt | None = None
    """How many solved examples to put in each prompt. The default is each task's own number."""
    chat_template: bool = False
    """Whether to put each prompt through the chat template, with its examples as earlier turns."""


class PythonEval(Eval):
    type: Literal["python"]
    """Calls your `function(checkpoint, params)`, which returns a dict of numbers."""
    function: str
    """The function to call, as `file.py:name` or `module:name`. From Python, it may be the function itself."""
    params: dict[str, Any] = {}
    """Values that are added to the job's `params`, or replace them, for this eval."""


class CommandEval(Eval):
    type: Literal["command"]
    """Runs your program, whose last line of output is a JSON object of numbers."""
    argv: Annotated[list[str], Field(min_length=1)]
    """The program and its arguments. It runs in the job file's folder, with `{checkpoint}` and `{step}` filled in."""


def _icl_with_tasks_as_gauntlet(given: Any) -> Any:
    if isinstance(given, dict) and given.get("type") == "icl" and "tasks" in given:
        return given | {"type": "gauntlet"}
    return given


ModelEval = LossEval | IclEval | GauntletEval | GenerateEval | DriftEval | HarnessEval
"""The evals that score a model, and not a checkpoint's files."""
AnyEval = Annotated[
    ModelEval | PythonEval | CommandEval, Field(discriminator="type"), BeforeValidator(_icl_with_tasks_as_gauntlet)
]


class Best(Section):
    """How the best checkpoint is chosen, and when training stops early."""

    metric: str
    """The metric that ranks the checkpoints: `<eval>/<metric>`, or one that the training loop reports."""
    mode: Literal["min", "max"] | None = None
    """Whether the lowest or the highest value is best. It is needed only if the metric's name does not tell."""
    patience: PositiveInt | None = None
    """Training ends after this many scores in a row that are no better than the best."""


class MaxDrop(Section):
    """How much quality an export may lose before it is refused."""

    metric: str
    """The metric to compare, as `<eval>/<metric>`."""
    relative: NonNegativeFloat
    """How much worse than its checkpoint the export may score, as a share: 0.01 is 1%."""


GROUPED_FORMATS = ("int4", "w4a8")
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "f16": "fp16", "float32": "fp32", "f32": "fp32"}


def _short_dtype_name(name: object) -> object:
    return _DTYPES.get(str(name), name)


def _lower_case(name: object) -> str:
    return str(name).lower()


Dtype = Annotated[Literal["bf16", "fp16", "fp32"], BeforeValidator(_short_dtype_name)]
Quantization = Annotated[Literal["q8_0", "q4_0", "q4_1", "bf16", "f16"], BeforeValidator(_lower_case)]


class Export(Section):
    """One form in which the trained model is written."""

    format: Literal["hf", "adapter", "int8", "int4", "fp8", "w4a8", "gguf"] = "hf"
    """The format to write the model in."""
    dtype: Dtype | None = None
    """For `hf`, the type of the weights. The default is the type that training computed in."""
    quantization: Quantization | None = None
    """For `gguf`, the type of the weights. The default is `q8_0`."""
    group_size: PositiveInt | None = None
    """For `int4` and `w4a8`, how many weights share a scale. The default is 32, or less if a layer's width needs it."""
    calibration: str | None = None
    """For 4-bit formats, a file of rows to calibrate the rounding on, or `none` to round to the nearest value. The
    default is the training rows."""
    max_drop: MaxDrop | None = None
    """The export fails if it scores worse than its checkpoint by more than this."""
    timeout: Time = Duration(14400, "seconds")
    """The longest time that one try of the export may take, with its scoring."""

    @property
    def has_4_bits(self) -> bool:
        return self.format in GROUPED_FORMATS or self.quantization in ("q4_0", "q4_1")

    @model_validator(mode="after")
    def _check_settings_suit_format(self) -> Self:
        if self.group_size and self.format not in GROUPED_FORMATS:
            raise ValueError(f"{self.format} has no groups. Remove group_size, or use int4 or w4a8")
        for key, format in (("dtype", "hf"), ("quantization", "gguf")):
            if getattr(self, key) and self.format != format:
                raise ValueError(f"{key} is for format: {format}. Remove it, or use that format")
        if self.calibration not in (None, "none") and not self.has_4_bits:
            raise ValueError("only 4 bits are calibrated. Remove calibration, or use int4, w4a8, q4_0 or q4_1")
        return self
