"""A job's settings as the code that works on a model takes them: only what it needs, and with nothing left open."""

from typing import Any, Literal, Self, cast

from outlast.job.durations import Cadence
from outlast.job.settings.job import Job
from outlast.job.settings.training import Data, Model, Precision, Train


class ModelSpec(Model):
    """All that decides a model's starting weights, its tokenizer and its kernels."""

    seed: int
    trains: bool
    """A model that is only scored is taken as it is stored."""
    chat_template: str | None
    system: str | None
    template_kwargs: dict[str, Any]
    formats_rows: bool = False
    """Whether the job has a `data.format` of its own."""
    precision: Precision
    kernels: Literal["auto", "plain"]
    is_sharded: bool
    """Whether the job says so. `auto` may shard it too."""

    def changed(self, **settings: Any) -> Self:
        return self.model_copy(update=settings)

    def about(self, pretrained: str, revision: str | None = None) -> Self:
        """Another model, taken as it is."""
        other = Model(pretrained=pretrained, revision=revision, trust_remote_code=self.trust_remote_code)
        return self.changed(**dict(other) | {"trains": False})


class DataSpec(Data):
    """All that decides the examples, beside the tokenizer."""

    seq_len: int
    seed: int
    pairs: bool
    """Whether a preference row gives both its sides, or only the chosen one."""
    prompts: bool
    """Whether rows are only to be answered, so that they need no reply."""
    vocab_size: int | None
    """Where the model's is not the tokenizer's."""


class Recipe(Train):
    duration: Cadence
    batch_size: int
    lr: float


class ModelJob(Job):
    """A job that has a model, and no loop of its own."""

    model: Model

    @classmethod
    def of(cls, job: Job) -> Self:
        assert job.model
        return cast(Self, cls.model_construct(**dict(job)).placed(job.places))

    @property
    def model_spec(self) -> ModelSpec:
        settings: dict[str, Any] = dict(self.model) | {"precision": self.train.precision, "kernels": self.train.kernels}
        settings |= {key: getattr(self.data, key) for key in ("chat_template", "system", "template_kwargs")}
        settings["formats_rows"] = bool(self.data.format or any(source.format for source in self.data.train))
        is_sharded = self.compute.parallelism in ("fsdp", "hsdp")
        return ModelSpec.model_construct(**settings, seed=self.seed, trains=self.trains, is_sharded=is_sharded)

    def data_spec(self, pairs: bool) -> DataSpec:
        vocab_size = (self.model.architecture or {}).get("vocab_size")
        return DataSpec.model_construct(
            **dict(self.data), seed=self.seed, pairs=pairs, prompts=bool(self.train.rewards), vocab_size=vocab_size
        )


class TrainingJob(ModelJob):
    """One that trains, once planning has filled in its defaults."""

    train: Recipe

    @classmethod
    def of(cls, job: Job) -> Self:
        return super().of(job.model_copy(update={"train": Recipe.model_construct(**dict(job.train))}))
