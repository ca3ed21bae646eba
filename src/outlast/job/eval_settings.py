"""The `evals`, `best` and `exports` sections."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from outlast.job.durations import Cadence, Duration, Time
from outlast.job.section import OneOrMore, Section, Texts
from outlast.job.training_settings import Precision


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
    """The container image (Slurm with Pyxis, or Ray)."""


class Eval(Section):
    every: Cadence | None = None
    """The cadence; each time forces a checkpoint. Without it, the eval runs on the last checkpoint."""
    limit: PositiveInt | None = None
    """Score only this many rows, from the start."""
    batch_size: PositiveInt | None = None
    """Rows in one forward pass. It changes speed and memory, not the score."""
    precision: Precision = "auto"
    """What products are computed in."""
    baseline: bool = True
    """Also score the pretrained model, as step 0."""
    timeout: Time = Duration(7200, "seconds")
    """The longest that one try may run."""
    compute: EvalCompute | None = None
    """Resources of its own, so that it runs beside training: as a Slurm job or a Ray task under those launchers."""


class LossEval(Eval):
    type: Literal["loss"]
    """Loss and perplexity over the learned tokens."""
    data: Texts | None = None
    """Files to score. By default the validation rows."""


class IclEval(Eval):
    type: Literal["icl"]
    """One of llm-foundry's in-context-learning tasks."""
    dataset_uri: str
    """The task's JSON Lines file."""
    icl_task_type: Literal["language_modeling", "multiple_choice", "schema", "generation_task_with_answers"]
    """How rows are scored."""
    num_fewshot: Annotated[list[NonNegativeInt], OneOrMore] = [0]
    """Numbers of examples in the prompt; one score for each."""


class GauntletEval(Eval):
    type: Literal["gauntlet"]
    """A file of in-context-learning tasks, with weighted categories over them."""
    tasks: str
    """A YAML file with `icl_tasks`."""
    gauntlet: str | None = None
    """A YAML file with `eval_gauntlet`."""


class GenerateEval(Eval):
    type: Literal["generate"]
    """Greedy answers to held-out rows."""
    data: Texts | None = None
    """Files of rows. By default the validation rows."""


class HarnessEval(Eval):
    type: Literal["harness"]
    """Tasks of lm-evaluation-harness."""
    tasks: Texts
    """Task names, or local YAML files."""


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


ModelEval = LossEval | IclEval | GauntletEval | GenerateEval | HarnessEval
AnyEval = Annotated[ModelEval | PythonEval | CommandEval, Field(discriminator="type")]


class Best(Section):
    metric: str
    """`<eval>/<metric>`, or a metric that the loop reports."""
    mode: Literal["min", "max"] = "min"
    """Whether lower or higher is better."""
    patience: PositiveInt | None = None
    """End training after this many scores in a row that are not the best."""


class MaxDrop(Section):
    metric: str
    """`<eval>/<metric>`."""
    relative: NonNegativeFloat
    """How much worse than the checkpoint the export may score: 0.01 is 1%."""


class Export(Section):
    format: Literal["hf", "adapter", "int8", "int4", "fp8", "w4a8"] = "hf"
    """What to write."""
    group_size: PositiveInt | None = None
    """`int4` and `w4a8`: the weights that share a scale."""
    max_drop: MaxDrop | None = None
    """Fail the export if it lost more than this."""
    timeout: Time = Duration(14400, "seconds")
    """The longest that one try, scoring included, may run."""
