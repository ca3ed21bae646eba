"""A whole job."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, PrivateAttr, field_validator, model_validator

from outlast.errors import InputError
from outlast.job.durations import Cadence, CadenceOrAuto, Duration, Time
from outlast.job.settings.compute import Compute
from outlast.job.settings.evals import AnyEval, Best, EvalCompute, Export, ModelEval
from outlast.job.settings.section import Name, Section
from outlast.job.settings.trackers import Trackers
from outlast.job.settings.training import Data, Model, Train


class Retention(Section):
    every: CadenceOrAuto = Duration(300, "seconds")
    """How often, or [`auto`](guarantees.md#how-often-to-save). The last step, a due eval and a stop also save."""
    keep_last: PositiveInt = 2
    """How many of the latest checkpoints to keep."""
    keep_best: NonNegativeInt = 1
    """How many of the best checkpoints to keep. The very best is kept while an export needs it."""
    keep_every: Cadence | None = None
    """Also save at this cadence, and keep those checkpoints for good."""


class Budget(Section):
    time: Time | None = None
    """Training time, summed over attempts. Set-up and the final evals and exports are not charged."""


class Job(Section):
    name: str = Field("run", min_length=1, max_length=200)
    """The run lives in `runs/<name>` unless `--dir` says otherwise. By default the job file's name."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the weights, the order of the data and dropout."""
    model: Model | None = None
    """The model to train, score or export."""
    data: Data = Data()
    """What to train on."""
    train: Train = Train()
    """How to train."""
    entrypoint: str | None = None
    """Your own loop, as `file.py:function` or `module:function`, in place of `model`, `data.train` and `train`."""
    params: dict[str, Any] = {}
    """Free settings for your own loop and evals."""
    workdir: str | None = None
    """Where ranks and workers run. By default the job file's folder."""
    checkpoint: Retention = Retention()
    """When to save, and what to keep."""
    evals: dict[Name, AnyEval] = {}
    """Evals by name. A job with validation rows also gets `val: {type: loss, every: 25%}`, or with rewards,
    the reward of greedy answers."""
    best: Best | None = None
    """What makes a checkpoint the best. Without it, the last is exported."""
    exports: dict[Name, Export] = {}
    """Exports by name. A job that trains a model and has no such section gets `model: {format: hf}`."""
    budget: Budget = Budget()
    """Limits on the run."""
    compute: Compute = Compute()
    """Where and how the job runs."""
    trackers: Trackers = Trackers()
    """Where else to send metrics and events."""

    _places: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def trains(self) -> bool:
        return bool(self.entrypoint or self.data.train)

    @property
    def secrets(self) -> list[str]:
        """The environment variables that the run needs, and whose values are never stored or shown."""
        return [*self.compute.secrets, *self.trackers.secrets]

    @property
    def model_evals(self) -> dict[str, ModelEval]:
        """All but the `python` and `command` evals, which take a checkpoint and not a model."""
        return {name: spec for name, spec in self.evals.items() if isinstance(spec, ModelEval)}

    @property
    def eval_compute(self) -> dict[str, EvalCompute]:
        """Of the evals that have resources of their own."""
        return {name: spec.compute for name, spec in self.evals.items() if spec.compute}

    def changed(self, **sections: dict[str, Any]) -> Self:
        """A copy with those settings of those sections replaced. It is not validated again."""
        copies = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=copies)

    def placed(self, places: dict[str, str]) -> Self:
        self._places = places
        return self

    @property
    def places(self) -> dict[str, str]:
        """Where each key was written."""
        return self._places

    def place(self, key: str) -> str:
        """Where `key`, or else the nearest section around it, was written: `job.yaml:14`."""
        return place_of(key, self._places)

    def located(self, error: InputError) -> InputError:
        """`error`, with the file and line of its setting in front."""
        return InputError(f"{self.place(error.key)}: {error}") if error.key and self._places else error

    @contextmanager
    def locating(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.located(error) from None

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, given: Any) -> Any:
        data = given.get("data") if isinstance(given, dict) else None
        if not isinstance(data, dict) or not data.get("train"):
            return given
        given = {"exports": {"model": {}}, "evals": {}, **given}
        model, train = given.get("model"), given.get("train", {})
        is_from_scratch = isinstance(model, dict) and model.get("architecture")
        if is_from_scratch and isinstance(train, dict) and not train.keys() & {"betas", "eps"}:
            given["train"] = {"optimizer": "auto"} | train
        if data.get("validation") != 0 and isinstance(given["evals"], dict):
            val = given["evals"].get("val", {"every": "25%"})
            given["evals"] = {"val": val, **given["evals"]}
            if isinstance(val, dict):
                given["evals"]["val"] = _usual_val(given.get("train"), val.get("type")) | val
        return given

    @field_validator("name", mode="before")
    @classmethod
    def _one_folder(cls, name: Any) -> Any:
        name = str(name) if isinstance(name, int | float) else name
        if isinstance(name, str) and (name in (".", "..") or "/" in name or re.search(r"[\x00-\x1f\x7f-\x9f]", name)):
            raise ValueError("a name is one folder's name, without / or control characters. Use --dir for a path")
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.model is None) == (self.entrypoint is None):
            raise InputError("a job needs either model (with data.train, to train it) or entrypoint", "model")
        if self.entrypoint:
            for key, is_set in (("data.train", self.data.train), ("train", self.train != Train())):
                if is_set:
                    raise InputError(f"{key} is for the built-in loop. With an entrypoint, use params", key)
        if self.model and not self.trains and not self.model.pretrained:
            raise InputError("a model from scratch needs data.train", "data")
        for name, export in self.exports.items():
            if export.format == "adapter" and self.model and not (self.model.lora and self.trains):
                raise InputError("an adapter export needs model.lora and data.train", f"exports.{name}")
            if export.max_drop:
                self._names_an_eval(export.max_drop.metric, f"exports.{name}.max_drop.metric")
        if self.best and self.model and "/" in self.best.metric:
            self._names_an_eval(self.best.metric, "best.metric")
        return self

    def _names_an_eval(self, metric: str, key: str) -> None:
        if metric.partition("/")[0] not in self.evals:
            names = ", ".join(self.evals) or "none"
            raise InputError(f"{key}: {metric} must start with an eval's name and a /. This job's evals: {names}", key)


def _usual_val(train: Any, kind: Any) -> dict[str, Any]:
    if kind or not (isinstance(train, dict) and train.get("rewards")):
        return {"type": "loss"}
    return {"type": "generate"} | {key: train[key] for key in ("rewards", "max_new_tokens") if key in train}


def place_of(key: str, places: dict[str, str]) -> str:
    while key and key not in places:
        key = key.rpartition(".")[0]
    return places.get(key, "job")
