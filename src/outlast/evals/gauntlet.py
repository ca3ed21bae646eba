"""The `gauntlet` eval: llm-foundry's file of tasks, and its weighted categories over them."""

import math
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field, NonNegativeInt, ValidationError

from outlast.errors import InputError
from outlast.evals.icl import Task
from outlast.evals.results import Inputs, Prepared, Scored, digest_of
from outlast.job.settings.evals import GauntletEval, IclTask
from outlast.job.settings.job import place_of
from outlast.job.settings.section import Section
from outlast.job.yaml_files import parse_yaml, read_text

S = TypeVar("S", bound=Section)


class Benchmark(Section):
    name: str
    num_fewshot: NonNegativeInt
    random_baseline: float = Field(0, ge=0, lt=1)

    @property
    def metric(self) -> str:
        return f"{self.name}/{self.num_fewshot}-shot/accuracy"


class Category(Section):
    name: str
    benchmarks: list[Benchmark] = Field(min_length=1)


class Gauntlet(Section):
    categories: list[Category]
    weighting: Literal["EQUAL", "SAMPLE_SZ", "LOG_SAMPLE_SZ"] = "EQUAL"
    subtract_random_baseline: bool = True
    rescale_accuracy: bool = True
    averages: dict[str, list[str]] = {}


class _Term(NamedTuple):
    """A combined score is the sum of `scale * (accuracy - offset)` over its terms."""

    metric: str
    scale: float
    offset: float


def prepare_gauntlet(spec: GauntletEval, inputs: Inputs, key: str, kept: Any) -> Prepared:
    texts = kept["texts"] if kept else {name: _text(spec, name, key) for name in ("tasks", "gauntlet")}
    tree, places = _parsed(texts["tasks"], spec.tasks)
    roots = _roots(spec, inputs.workdir)
    tasks, absent, files = {}, [], [spec.tasks, *filter(None, [spec.gauntlet])]
    for label, settings in _listed_tasks(tree, places).items():
        path, rows = kept["rows"].get(label, (None, None)) if kept else (_find(settings.dataset_uri, roots), None)
        files.append(path or settings.dataset_uri)
        if path:
            batch_size = spec.batch_size or settings.batch_size
            found = settings.model_copy(update={"dataset_uri": path, "batch_size": batch_size})
            tasks[label] = Task(found, spec.limit, inputs.tokenizer, inputs.config, f"{key}.tasks", rows)
        else:
            absent.append(f"{label} ({settings.dataset_uri.rpartition('/')[2]})")
    where = " or ".join(dict.fromkeys(map(str, roots)))
    if not tasks:
        raise InputError(f"no task of {spec.tasks} has its data in {where}. Set {key}.data_root.", f"{key}.data_root")
    notes = [f"Not scored, because their data is absent: {', '.join(absent)}."] if absent else []

    parts = {label: task.prepared() for label, task in tasks.items()}
    sizes = {f"{label}/{metric}": len(tasks[label].rows) for label, part in parts.items() for metric in part.metrics}
    if spec.gauntlet:
        tree, places = _parsed(texts["gauntlet"], spec.gauntlet)
    combined: dict[str, list[_Term]] = {}
    if spec.gauntlet or isinstance(tree.get("eval_gauntlet"), dict):
        combined, unscored = _combinations(_gauntlet(tree, places), sizes)
        notes += unscored

    def score(model: Any, kernels: str) -> Scored:
        scored = Scored(notes=list(notes))
        for label, part in parts.items():
            scored.include(label, part.score(model, kernels))
        for name, terms in combined.items():
            _add_combined(scored, name, terms)
        return scored

    listed = [task.settings.model_dump(exclude={"dataset_uri", "batch_size"}) for task in tasks.values()]
    digest = digest_of([listed, [part.digest for part in parts.values()], combined])
    warnings = [f"{label}: {warning}" for label, part in parts.items() for warning in part.warnings]
    read = {"texts": texts, "rows": {label: (task.settings.dataset_uri, task.rows) for label, task in tasks.items()}}
    return Prepared(
        [*sizes, *combined], digest, notes + warnings, score, files, lambda: read, modes=dict.fromkeys(combined, "max")
    )


def task_files(spec: GauntletEval, workdir: str | None, key: str) -> dict[str, str]:
    """The data of each task that has it, by label."""
    tasks = _listed_tasks(*_parsed(_text(spec, "tasks", key), spec.tasks))
    return {label: path for label, task in tasks.items() if (path := _find(task.dataset_uri, _roots(spec, workdir)))}


def _roots(spec: GauntletEval, workdir: str | None) -> list[Path]:
    return [Path(spec.data_root)] if spec.data_root else [Path(spec.tasks).parent, Path(workdir or ".")]


def _text(spec: GauntletEval, setting: str, key: str) -> str:
    if (path := getattr(spec, setting)) and not Path(path).is_file():
        raise InputError(f"{key}.{setting}: there is no file {path}. Check the path.", f"{key}.{setting}")
    return read_text(Path(path)) if path else ""


def _parsed(text: str, path: str) -> tuple[dict[str, Any], dict[str, str]]:
    tree, places = parse_yaml(text, path)
    return tree if isinstance(tree, dict) else {}, places


def _validated(section: type[S], given: Any, key: str, places: dict[str, str]) -> S:
    try:
        return section.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join([key, *map(str, problem["loc"])])
        causes = {"missing": "is missing. Add it", "extra_forbidden": "is an unknown key. Correct or remove it"}
        cause = causes.get(problem["type"], f"is {problem['input']!r:.60}. {problem['msg']}")
        raise InputError(f"{place_of(key, places)}: {key} {cause}.") from None


def _listed_tasks(tree: dict[str, Any], places: dict[str, str]) -> dict[str, IclTask]:
    if not isinstance(tree.get("icl_tasks"), list) or not tree["icl_tasks"]:
        raise InputError(f"{place_of('icl_tasks', places)}: a file of tasks needs a list under icl_tasks.")
    tasks = {}
    for index, given in enumerate(tree["icl_tasks"]):
        task = _validated(IclTask, given, f"icl_tasks.{index}", places)
        if not task.label or task.label in tasks:
            raise InputError(f"{place_of(f'icl_tasks.{index}.label', places)}: give each task a label of its own.")
        tasks[task.label] = task
    return tasks


def _find(uri: str, roots: list[Path]) -> str | None:
    if "://" in uri:
        return uri
    paths = (root / path for path in (Path(uri), Path(uri).name) for root in roots)
    return next((str(path) for path in paths if path.is_file()), None)


def _gauntlet(tree: dict[str, Any], places: dict[str, str]) -> Gauntlet:
    if "eval_gauntlet" not in tree:
        raise InputError(f"{places['']}: a gauntlet's file needs an eval_gauntlet section.")
    gauntlet = _validated(Gauntlet, tree["eval_gauntlet"], "eval_gauntlet", places)

    def refuse(key: str, cause: str) -> InputError:
        return InputError(f"{place_of(f'eval_gauntlet.{key}', places)}: {cause}.")

    names = [category.name for category in gauntlet.categories]
    if len({*names, *gauntlet.averages}) < len(names) + len(gauntlet.averages):
        raise refuse("categories", "give each category and average a name of its own")
    if gauntlet.rescale_accuracy and not gauntlet.subtract_random_baseline:
        raise refuse("rescale_accuracy", "rescaling needs subtract_random_baseline. Set rescale_accuracy: false")
    for average, members in gauntlet.averages.items():
        if not members or not set(members) <= set(names):
            raise refuse(f"averages.{average}", f"{average} must list some of the categories: {', '.join(names)}")
    return gauntlet


def _combinations(gauntlet: Gauntlet, sizes: dict[str, int]) -> tuple[dict[str, list[_Term]], list[str]]:
    """The terms of each category and average that can be scored, and what to say of the others."""
    combined: dict[str, list[_Term]] = {}
    notes = []
    for category in gauntlet.categories:
        if missing := [f"{b.name} ({b.num_fewshot}-shot)" for b in category.benchmarks if b.metric not in sizes]:
            notes.append(f"{category.name} has no score: it lacks {', '.join(missing)}.")
            continue
        weights = [
            {"EQUAL": 1, "SAMPLE_SZ": rows, "LOG_SAMPLE_SZ": max(math.log2(rows), 1)}[gauntlet.weighting]
            for rows in (sizes[benchmark.metric] for benchmark in category.benchmarks)
        ]
        combined[category.name] = []
        for benchmark, weight in zip(category.benchmarks, weights, strict=True):
            scale = weight / sum(weights) / (1 - benchmark.random_baseline * gauntlet.rescale_accuracy)
            offset = benchmark.random_baseline * gauntlet.subtract_random_baseline
            combined[category.name].append(_Term(benchmark.metric, scale, offset))
    for average, members in gauntlet.averages.items():
        if missing := [name for name in members if name not in combined]:
            notes.append(f"{average} has no score: it lacks {', '.join(missing)}.")
        else:
            terms = [term for name in members for term in combined[name]]
            combined[average] = [term._replace(scale=term.scale / len(members)) for term in terms]
    return combined, notes


def _add_combined(scored: Scored, name: str, terms: list[_Term]) -> None:
    value = sum(term.scale * (scored.metrics[term.metric] - term.offset) for term in terms)
    # Benchmarks are independent samples, but one may count in several categories.
    scales = {term.metric: sum(other.scale for other in terms if other.metric == term.metric) for term in terms}
    spreads = [(scale, scored.spread[metric]) for metric, scale in scales.items()]
    known = all(spread["stderr"] is not None for _, spread in spreads)
    stderr = math.hypot(*(scale * spread["stderr"] for scale, spread in spreads)) if known else None
    scored.add(name, value, sum(spread["rows"] for _, spread in spreads), stderr)
