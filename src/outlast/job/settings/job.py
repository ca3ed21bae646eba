"""`Job`, which holds every section, with the defaults and the checks that span several of them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, PrivateAttr, ValidationInfo, field_validator, model_validator

from outlast.errors import InputError
from outlast.job.durations import Cadence, CadenceOrAuto, Duration, Time
from outlast.job.settings.compute import Compute
from outlast.job.settings.evals import AnyEval, Best, EvalCompute, Export, HeldOutEval, ModelEval
from outlast.job.settings.section import Name, Section
from outlast.job.settings.trackers import Trackers
from outlast.job.settings.training import Data, Model, Train

_SLASH_OR_CONTROL = re.compile(r"[/\x00-\x1f\x7f-\x9f]")


class Retention(Section):
    """The `checkpoint` section: when to save, and which checkpoints to keep."""

    every: CadenceOrAuto = Duration(300, "seconds")
    """How often to save a checkpoint, or [`auto`](guarantees.md#how-often-to-save). One is also saved at the last step,
    for each eval, and at a stop."""
    keep_last: PositiveInt = 2
    """How many of the latest checkpoints to keep."""
    keep_best: NonNegativeInt = 1
    """How many of the best checkpoints to keep. The very best one is kept in any case while an export needs it."""
    keep_every: Cadence | None = None
    """A further cadence at which to save. These checkpoints are kept for good."""


class Budget(Section):
    """The `budget` section: limits at which a run stops, and from which it can be continued."""

    time: Time | None = None
    """The most time to train for, summed over all restarts. Set-up and the final evals and exports do not count."""


class Job(Section):
    """Everything that a user says about one run. `job.loader.read_job` makes one from a file or a dict."""

    name: str = Field("run", min_length=1, max_length=200)
    """The run's name. Its folder is `runs/<name>` unless `--dir` gives another. The default is the job file's name; for
    a dict that holds frames or functions, it is `run-` and a hash of the settings."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed for new weights, for the order of the data and for dropout."""
    model: Model | None = None
    """The model to train, score or export."""
    data: Data = Data()
    """The data to train and validate on, and how to read it."""
    train: Train = Train()
    """The objective, the duration and the optimizer of training."""
    entrypoint: str | None = None
    """Your own training loop, as `file.py:function` or `module:function`. It replaces `model`, `data.train` and
    `train`. From Python, it may be the function itself."""
    params: dict[str, Any] = {}
    """Any settings of your own, which are passed to your loop and to your evals."""
    workdir: str | None = None
    """The working directory of training, evals and exports. The default is the job file's folder."""
    checkpoint: Retention = Retention()
    """When to save checkpoints, and which ones to keep."""
    evals: dict[Name, AnyEval] = {}
    """The evals to run, each under a name. A job with validation rows also gets `val: {type: loss, every: 25%}`. If it
    trains on rewards, `val` is the reward of greedy answers instead. With `data.test`, `val` is repeated on the test
    rows as `test`, and any other eval of the validation rows as `test_<name>`."""
    drift: bool = True
    """Whether a job that trains a pretrained model also gets the eval `drift: {type: drift}`."""
    best: Best | None = None
    """How to choose the best checkpoint, which is the one exported. Without this, the last one is exported."""
    exports: dict[Name, Export] = {}
    """The exports to write, each under a name. A job that trains a model and has no such section gets
    `model: {format: hf}`."""
    budget: Budget = Budget()
    """Limits at which the run saves and stops."""
    compute: Compute = Compute()
    """Where the job runs, and on what."""
    trackers: Trackers = Trackers()
    """Other tools to send the run's metrics and events to."""

    _places: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def trains(self) -> bool:
        """Whether the job trains anything. One that does not only scores and exports a pretrained model."""
        return bool(self.entrypoint or self.data.train)

    @property
    def secrets(self) -> list[str]:
        """The environment variables that the run needs, and whose values are never stored or shown."""
        return [*self.compute.secrets, *self.trackers.secrets]

    @property
    def model_evals(self) -> dict[str, ModelEval]:
        """The evals by name, except those of type `python` or `command`, which take a checkpoint and not a model."""
        return {name: spec for name, spec in self.evals.items() if isinstance(spec, ModelEval)}

    @property
    def eval_compute(self) -> dict[str, EvalCompute]:
        """The resources of each eval that has its own, by the eval's name."""
        return {name: spec.compute for name, spec in self.evals.items() if spec.compute}

    def validation_twin(self, name: str) -> str | None:
        """Return the name of the eval that the test eval `name` repeats on the test rows, or None."""
        twins = (other for other in self.evals if name_on_test_rows(other) == name)
        return next(twins, None) if self.evals[name].on_test_rows else None

    def require_not_test(self, metric: str, key: str) -> None:
        """Raise InputError if `metric`, by which the setting `key` would choose something, is of the test rows."""
        name, _, rest = metric.partition("/")
        spec = self.evals.get(name)
        own_data = getattr(spec, "data", None) or []
        own_paths = set(own_data.values() if isinstance(own_data, dict) else own_data)
        if spec and (spec.on_test_rows or own_paths.intersection(self.data.files_of("test"))):
            twin = self.validation_twin(name)
            fix = f"Use {twin}/{rest}." if twin else "Name a score of the validation rows."
            raise InputError(f"{key}: {metric} is of the test rows, and nothing may be chosen by those. {fix}", key)

    def changed(self, **sections: dict[str, Any]) -> Self:
        """Return a copy with some settings replaced, as in `changed(train={"lr": 1e-4})`. The copy is not validated."""
        copies = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=copies)

    def with_places(self, places: dict[str, str]) -> Self:
        """Remember where each dotted key was written, for error messages, and return this job."""
        self._places = places
        return self

    @property
    def places(self) -> dict[str, str]:
        """Where each dotted key was written, such as `job.yaml:14`."""
        return self._places

    def place(self, key: str) -> str:
        """Return where `key`, or else the nearest section around it, was written, such as `job.yaml:14`."""
        return place_of(key, self._places)

    def located(self, error: InputError) -> InputError:
        """Return the error with the file and line of its setting in front, if it names a setting."""
        return InputError(f"{self.place(error.key)}: {error}") if error.key and self._places else error

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Put the file and line of its setting in front of any `InputError` that the block raises."""
        try:
            yield
        except InputError as error:
            raise self.located(error) from None

    @model_validator(mode="before")
    @classmethod
    def _add_training_defaults(cls, given: Any) -> Any:
        """Give a job with training data its default export, its `val` eval and, from scratch, its optimizer.

        The settings are still as the user wrote them, so any of them may have the wrong type.
        """
        data = given.get("data") if isinstance(given, dict) else None
        if not isinstance(data, dict) or not data.get("train"):
            return given
        given = {"exports": {"model": {}}, "evals": {}, **given}
        model = given.get("model")
        train = given.get("train", {})
        is_from_scratch = isinstance(model, dict) and model.get("architecture")
        if is_from_scratch and isinstance(train, dict) and not train.keys() & {"betas", "eps"}:
            given["train"] = {"optimizer": "auto"} | train
        if data.get("validation") != 0 and isinstance(given["evals"], dict):
            val = given["evals"].get("val", {"every": "25%"})
            given["evals"] = {"val": val, **given["evals"]}
            if isinstance(val, dict):
                given["evals"]["val"] = _default_val(given.get("train"), val.get("type")) | val
        elif data.get("test") and isinstance(given["evals"], dict):
            given["evals"] = {"test": _default_val(given.get("train"), None) | {"split": "test"}, **given["evals"]}
        return given

    @field_validator("evals")
    @classmethod
    def _add_test_evals(cls, evals: dict[str, AnyEval], info: ValidationInfo) -> dict[str, AnyEval]:
        """Repeat each eval of the validation rows on the test rows, unless the job has its own settings for that."""
        if "data" not in info.data or not info.data["data"].test:
            return evals
        twins = {}
        for name, spec in evals.items():
            if not isinstance(spec, HeldOutEval) or spec.has_own_rows or spec.on_test_rows:
                continue
            twin = name_on_test_rows(name)
            if twin in evals and not evals[twin].on_test_rows:
                cause = f"with data.test, {twin} is the name of {name} on the test rows"
                raise InputError(f"{cause}. Rename your eval, or give it split: test", f"evals.{twin}")
            gives_scores = spec.type == "loss" or spec.match != "none" or spec.rewards
            if gives_scores and twin not in evals:
                twins[twin] = spec.model_copy(update={"split": "test", "every": None})
        return evals | twins

    @field_validator("name", mode="before")
    @classmethod
    def _check_name_is_one_folder(cls, name: Any) -> Any:
        if isinstance(name, int | float):
            name = str(name)
        if isinstance(name, str) and (name in (".", "..") or _SLASH_OR_CONTROL.search(name)):
            raise ValueError("a name is one folder's name, without / or control characters. Use --dir for a path")
        return name

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        if (self.model is None) == (self.entrypoint is None):
            raise InputError("a job needs either model (with data.train, to train it) or entrypoint", "model")
        if self.entrypoint:
            # `deterministic` also holds for the built-in evals and exports of a Trainer's model.
            sets_training = self.train != Train(deterministic=self.train.deterministic)
            for key, is_set in (("data.train", self.data.train), ("train", sets_training)):
                if is_set:
                    raise InputError(f"{key} is for the built-in loop. With an entrypoint, use params", key)
        if self.model and not self.trains and not self.model.pretrained:
            raise InputError("a model from scratch needs data.train", "data")
        for name, export in self.exports.items():
            if export.format == "adapter" and self.model and not (self.model.lora and self.trains):
                raise InputError("an adapter export needs model.lora and data.train", f"exports.{name}")
            if export.max_drop:
                self._require_metric_of_an_eval(export.max_drop.metric, f"exports.{name}.max_drop.metric")
                self.require_not_test(export.max_drop.metric, f"exports.{name}.max_drop.metric")
        if self.best and self.model and "/" in self.best.metric:
            self._require_metric_of_an_eval(self.best.metric, "best.metric")
        if self.best:
            self.require_not_test(self.best.metric, "best.metric")
        for name, spec in self.evals.items():
            if spec.on_test_rows and not self.data.test:
                raise InputError("split: test needs data.test. Set that, or remove the eval", f"evals.{name}")
        return self

    def _require_metric_of_an_eval(self, metric: str, key: str) -> None:
        if metric.partition("/")[0] not in self.evals:
            names = ", ".join(self.evals) or "none"
            raise InputError(f"{key}: {metric} must start with an eval's name and a /. This job's evals: {names}", key)


def name_on_test_rows(eval_name: str) -> str:
    """Return the name under which an eval of the validation rows is repeated on the test rows."""
    return "test" if eval_name == "val" else f"test_{eval_name}"


def _default_val(train: Any, given_type: Any) -> dict[str, Any]:
    """Return the defaults of the `val` eval: the loss, or the training rewards if the job has any and gives no type."""
    has_rewards = isinstance(train, dict) and train.get("rewards")
    if given_type or not has_rewards:
        return {"type": "loss"}
    return {"type": "generate"} | {key: train[key] for key in ("rewards", "max_new_tokens") if key in train}


def place_of(key: str, places: dict[str, str]) -> str:
    """Return the entry of `places` for a dotted key, or else that of the nearest section around the key."""
    while key and key not in places:
        key = key.rpartition(".")[0]
    return places.get(key, "job")
