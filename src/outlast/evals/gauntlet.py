"""The `gauntlet` eval: llm-foundry's file of in-context-learning tasks, and its weighted categories over them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict, TypeVar

from pydantic import Field, NonNegativeInt, ValidationError
from transformers import PreTrainedModel

from outlast.errors import InputError
from outlast.evals.base import EvalInputs, PreparedEval, digest_of
from outlast.evals.icl import PreparedTask, prepare_task
from outlast.evals.icl_rows import TaskRow
from outlast.grading.results import EvalResult
from outlast.job.settings.evals import GauntletEval, IclTask
from outlast.job.settings.job import place_of
from outlast.job.settings.section import Section
from outlast.job.yaml_files import parse_yaml, read_text
from outlast.stats import intervals
from outlast.storage.records import Json

SectionType = TypeVar("SectionType", bound=Section)


class Benchmark(Section):
    """One task at one number of shots, as a member of a category."""

    name: str
    num_fewshot: NonNegativeInt
    random_baseline: float = Field(0, ge=0, lt=1)

    @property
    def metric(self) -> str:
        return f"{self.name}/{self.num_fewshot}-shot/accuracy"


class Category(Section):
    """A named group of benchmarks, whose accuracies are averaged into one score."""

    name: str
    benchmarks: list[Benchmark] = Field(min_length=1)


class Gauntlet(Section):
    """The `eval_gauntlet` section of llm-foundry's YAML, which says how tasks combine into categories and averages."""

    categories: list[Category]
    weighting: Literal["EQUAL", "SAMPLE_SZ", "LOG_SAMPLE_SZ"] = "EQUAL"
    subtract_random_baseline: bool = True
    rescale_accuracy: bool = True
    averages: dict[str, list[str]] = {}


class _Term(NamedTuple):
    """One benchmark's part in a combined score, which is the sum of `scale * (accuracy - offset)` over its terms.

    The eval's digest includes this class's `repr`, so renaming it or its fields would void stored results.
    """

    metric: str
    scale: float
    offset: float


class _YamlFile(NamedTuple):
    """A parsed YAML file, with the file and line of each dotted key in it."""

    content: Json
    places: dict[str, str]


class _Snapshot(TypedDict):
    """All that the eval takes from its files, as JSON."""

    texts: dict[str, str]
    """The text of the YAML files that the settings `tasks` and `gauntlet` name."""
    rows: dict[str, tuple[str, list[TaskRow]]]
    """The path and the rows of each task that has data, by label."""


class PreparedGauntlet(PreparedEval):
    """A `gauntlet` eval. Tasks whose data is absent are left out, and so is any combined score that needs them."""

    def __init__(self, spec: GauntletEval, inputs: EvalInputs, key: str, snapshot: _Snapshot | None) -> None:
        if snapshot:
            self._texts = snapshot["texts"]
        else:
            self._texts = {
                "tasks": _read_file(spec.tasks, f"{key}.tasks"),
                "gauntlet": _read_file(spec.gauntlet, f"{key}.gauntlet"),
            }
        tasks_file = _parse(self._texts["tasks"], spec.tasks)
        self.files = [spec.tasks, spec.gauntlet] if spec.gauntlet else [spec.tasks]
        self._tasks: dict[str, PreparedTask] = {}
        self._notes: list[str] = []
        self._prepare_tasks(_listed_tasks(tasks_file), spec, inputs, key, snapshot)

        row_counts: dict[str, int] = {}
        for label, task in self._tasks.items():
            row_counts |= {f"{label}/{metric}": len(task.rows) for metric in task.metrics}
        self._combined_scores: dict[str, list[_Term]] = {}
        if spec.gauntlet:
            self._combine(_read_gauntlet(_parse(self._texts["gauntlet"], spec.gauntlet)), row_counts)
        elif isinstance(tasks_file.content.get("eval_gauntlet"), dict):
            self._combine(_read_gauntlet(tasks_file), row_counts)

        self.metrics = [*row_counts, *self._combined_scores]
        self.modes = dict.fromkeys(self._combined_scores, "max")
        task_warnings = [f"{label}: {warning}" for label, task in self._tasks.items() for warning in task.warnings]
        self.warnings = self._notes + task_warnings
        tasks = self._tasks.values()
        task_settings = [task.settings.model_dump(exclude={"dataset_uri", "batch_size"}) for task in tasks]
        self.digest = digest_of([task_settings, [task.digest for task in tasks], self._combined_scores])

    def snapshot(self) -> _Snapshot:
        rows = {label: (task.settings.dataset_uri, task.rows) for label, task in self._tasks.items()}
        return {"texts": self._texts, "rows": rows}

    def score(self, model: PreTrainedModel, backend: str) -> EvalResult:
        result = EvalResult(notes=list(self._notes))
        for label, task in self._tasks.items():
            result.include(label, task.score(model, backend))
        for name, terms in self._combined_scores.items():
            _add_combined_score(result, name, terms)
        return result

    def _prepare_tasks(
        self,
        listed: Mapping[str, IclTask],
        spec: GauntletEval,
        inputs: EvalInputs,
        key: str,
        snapshot: _Snapshot | None,
    ) -> None:
        """Prepare each listed task whose data can be found, and note the others. Raises InputError if none has data."""
        roots = _data_roots(spec, inputs.workdir)
        absent = []
        for label, settings in listed.items():
            if snapshot:
                path, rows = snapshot["rows"].get(label, (None, None))
            else:
                path = _find_data(settings.dataset_uri, roots)
                rows = None
            self.files.append(path or settings.dataset_uri)
            if not path:
                absent.append(f"{label} ({settings.dataset_uri.rpartition('/')[2]})")
                continue
            changes = {"dataset_uri": path, "batch_size": spec.batch_size or settings.batch_size}
            self._tasks[label] = prepare_task(
                settings.model_copy(update=changes), spec.limit, inputs.tokenizer, inputs.config, f"{key}.tasks", rows
            )
        if not self._tasks:
            folders = " or ".join(dict.fromkeys(map(str, roots)))
            message = f"no task of {spec.tasks} has its data in {folders}. Set {key}.data_root."
            raise InputError(message, f"{key}.data_root")
        if absent:
            self._notes.append(f"Not scored, because their data is absent: {', '.join(absent)}.")

    def _combine(self, gauntlet: Gauntlet, row_counts: Mapping[str, int]) -> None:
        """Work out the terms of each category and average that can be scored, and note what the others lack.

        `row_counts` has an entry for every metric that the tasks report: the number of rows in that task's file.
        """
        for category in gauntlet.categories:
            missing = [
                f"{benchmark.name} ({benchmark.num_fewshot}-shot)"
                for benchmark in category.benchmarks
                if benchmark.metric not in row_counts
            ]
            if missing:
                self._notes.append(f"{category.name} has no score: it lacks {', '.join(missing)}.")
            else:
                self._combined_scores[category.name] = _category_terms(gauntlet, category, row_counts)
        for average, categories in gauntlet.averages.items():
            missing = [name for name in categories if name not in self._combined_scores]
            if missing:
                self._notes.append(f"{average} has no score: it lacks {', '.join(missing)}.")
            else:
                terms = [term for name in categories for term in self._combined_scores[name]]
                self._combined_scores[average] = [term._replace(scale=term.scale / len(categories)) for term in terms]


def task_files(spec: GauntletEval, workdir: str | None, key: str) -> dict[str, str]:
    """Return the data file of each of a gauntlet's tasks, by label. Tasks whose data is absent are left out."""
    tasks = _listed_tasks(_parse(_read_file(spec.tasks, f"{key}.tasks"), spec.tasks))
    roots = _data_roots(spec, workdir)
    paths = {label: _find_data(task.dataset_uri, roots) for label, task in tasks.items()}
    return {label: path for label, path in paths.items() if path}


def _data_roots(spec: GauntletEval, workdir: str | None) -> list[Path]:
    """Return the folders in which tasks' data is looked for: `data_root`, or else beside the tasks and the job file."""
    if spec.data_root:
        return [Path(spec.data_root)]
    return [Path(spec.tasks).parent, Path(workdir or ".")]


def _find_data(uri: str, roots: list[Path]) -> str | None:
    """Locate a task's data under the roots, by its whole path and then by its file name. A URL is returned as it is."""
    if "://" in uri:
        return uri
    for relative_path in (Path(uri), Path(uri).name):
        for root in roots:
            if (root / relative_path).is_file():
                return str(root / relative_path)
    return None


def _read_file(path: str | None, key: str) -> str:
    """Return the text of the file that the setting `key` names, or an empty string if it names none."""
    if not path:
        return ""
    if not Path(path).is_file():
        raise InputError(f"{key}: there is no file {path}. Check the path.", key)
    return read_text(Path(path))


def _parse(text: str, path: str) -> _YamlFile:
    """Parse a YAML file's text. A file that holds no mapping counts as an empty mapping."""
    content, places = parse_yaml(text, path)
    return _YamlFile(content if isinstance(content, dict) else {}, places)


def _validate(section: type[SectionType], value: object, key: str, places: dict[str, str]) -> SectionType:
    """Return the YAML value at `key` as a settings object, or raise InputError with the line of its first mistake."""
    try:
        return section.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        bad_key = ".".join([key, *map(str, problem["loc"])])
        causes = {"missing": "is missing. Add it", "extra_forbidden": "is an unknown key. Correct or remove it"}
        cause = causes.get(problem["type"], f"is {problem['input']!r:.60}. {problem['msg']}")
        raise InputError(f"{place_of(bad_key, places)}: {bad_key} {cause}.") from None


def _listed_tasks(file: _YamlFile) -> dict[str, IclTask]:
    """Return the checked settings of the tasks that a file lists under `icl_tasks`, by label."""
    entries = file.content.get("icl_tasks")
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{place_of('icl_tasks', file.places)}: a file of tasks needs a list under icl_tasks.")
    tasks = {}
    for index, entry in enumerate(entries):
        task = _validate(IclTask, entry, f"icl_tasks.{index}", file.places)
        if not task.label or task.label in tasks:
            raise InputError(f"{place_of(f'icl_tasks.{index}.label', file.places)}: give each task a label of its own.")
        tasks[task.label] = task
    return tasks


def _read_gauntlet(file: _YamlFile) -> Gauntlet:
    """Return a file's `eval_gauntlet` section. Raises InputError if it is missing or contradicts itself."""
    if "eval_gauntlet" not in file.content:
        raise InputError(f"{file.places['']}: a gauntlet's file needs an eval_gauntlet section.")
    gauntlet = _validate(Gauntlet, file.content["eval_gauntlet"], "eval_gauntlet", file.places)

    def error_at(key: str, cause: str) -> InputError:
        return InputError(f"{place_of(f'eval_gauntlet.{key}', file.places)}: {cause}.")

    categories = [category.name for category in gauntlet.categories]
    all_names = [*categories, *gauntlet.averages]
    if len(set(all_names)) < len(all_names):
        raise error_at("categories", "give each category and average a name of its own")
    if gauntlet.rescale_accuracy and not gauntlet.subtract_random_baseline:
        raise error_at("rescale_accuracy", "rescaling needs subtract_random_baseline. Set rescale_accuracy: false")
    for average, members in gauntlet.averages.items():
        if not members or not set(members) <= set(categories):
            cause = f"{average} must list some of the categories: {', '.join(categories)}"
            raise error_at(f"averages.{average}", cause)
    return gauntlet


def _category_terms(gauntlet: Gauntlet, category: Category, row_counts: Mapping[str, int]) -> list[_Term]:
    """Return the terms of a category's score: a weighted mean of accuracies, less any random baselines."""
    weights = [_benchmark_weight(gauntlet.weighting, row_counts[benchmark.metric]) for benchmark in category.benchmarks]
    terms = []
    for benchmark, weight in zip(category.benchmarks, weights, strict=True):
        baseline = benchmark.random_baseline
        scale = weight / sum(weights)
        if gauntlet.rescale_accuracy:
            scale /= 1 - baseline
        # The zero keeps the baseline's type, int or float, because the eval's digest tells 0 from 0.0.
        offset = baseline if gauntlet.subtract_random_baseline else baseline * 0
        terms.append(_Term(benchmark.metric, scale, offset))
    return terms


def _benchmark_weight(weighting: str, row_count: int) -> float:
    if weighting == "SAMPLE_SZ":
        return row_count
    if weighting == "LOG_SAMPLE_SZ":
        return max(math.log2(row_count), 1)
    return 1


def _add_combined_score(result: EvalResult, name: str, terms: list[_Term]) -> None:
    """Add the score of a category or an average to `result`, which already holds its benchmarks' accuracies."""
    value = sum(term.scale * (result.metrics[term.metric] - term.offset) for term in terms)
    # Different benchmarks are independent samples. One benchmark may count in several categories, so its scales add up.
    metrics = list(dict.fromkeys(term.metric for term in terms))
    scales = [sum(term.scale for term in terms if term.metric == metric) for metric in metrics]
    errors = [
        scale * _stderr_of_interval(result.estimate(metric)) for scale, metric in zip(scales, metrics, strict=True)
    ]
    row_count = sum(result.spread[metric]["rows"] for metric in metrics)
    result.add(name, intervals.normal(value, math.hypot(*errors), row_count))


def _stderr_of_interval(estimate: intervals.Estimate) -> float:
    """Return the standard error that an interval's width stands for, which is not 0 where every row is right."""
    if estimate.low is None or estimate.high is None:
        return math.nan
    return (estimate.high - estimate.low) / (2 * intervals.Z)
