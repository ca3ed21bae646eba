"""Views of a job for the code that works on a model: only the settings that it needs, with no default left open."""

from typing import Any, Literal, Self, cast

from outlast.job.durations import Cadence
from outlast.job.settings.job import Job
from outlast.job.settings.training import Data, Model, Precision, Train


class ModelSpec(Model):
    """All the settings that decide a model's starting weights, its tokenizer and its kernels."""

    seed: int
    trains: bool
    """Whether the model is trained. One that is only scored is loaded as it is stored."""
    chat_template: str | None
    system: str | None
    template_kwargs: dict[str, Any]
    formats_rows: bool = False
    """Whether the job has a `data.format` of its own."""
    precision: Precision
    kernels: Literal["auto", "plain"]
    is_sharded: bool
    """Whether the job asks for FSDP or HSDP. Under `auto`, planning may still choose to shard the model."""

    def changed(self, **settings: Any) -> Self:
        """Return a copy with some settings replaced. The copy is not validated."""
        return self.model_copy(update=settings)

    def for_other_model(self, pretrained: str, revision: str | None = None) -> Self:
        """Return the spec of another pretrained model, which is loaded as it is stored and is not trained."""
        other = Model(pretrained=pretrained, revision=revision, trust_remote_code=self.trust_remote_code)
        return self.changed(**dict(other) | {"trains": False})


class DataSpec(Data):
    """All the settings that, with the tokenizer, decide the examples."""

    seq_len: int
    seed: int
    pairs: bool
    """Whether a preference row gives both its sides, or only the chosen one."""
    prompts: bool
    """Whether rows are only to be answered, so that they need no reply."""
    vocab_size: int | None
    """The model's vocabulary size, if its architecture gives one in place of the tokenizer's."""


class PlannedTrain(Train):
    """The `train` section once planning has chosen the duration, the batch size and the learning rate."""

    duration: Cadence
    batch_size: int
    lr: float | Literal["auto"]
    """The ranks replace `auto` with a number before their first step."""


class ModelJob(Job):
    """A job that has a model, and no loop of its own."""

    model: Model

    @classmethod
    def of(cls, job: Job) -> Self:
        """Return the same job as this class, without validating it again."""
        assert job.model
        return cast(Self, cls.model_construct(**dict(job)).with_places(job.places))

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec.model_construct(
            **dict(self.model),
            seed=self.seed,
            trains=self.trains,
            chat_template=self.data.chat_template,
            system=self.data.system,
            template_kwargs=self.data.template_kwargs,
            formats_rows=bool(self.data.format or any(source.format for source in self.data.train)),
            precision=self.train.precision,
            kernels=self.train.kernels,
            is_sharded=self.compute.parallelism in ("fsdp", "hsdp"),
        )

    def data_spec(self, pairs: bool) -> DataSpec:
        """Return the settings that decide the examples. `pairs` is whether the objective takes both sides of a pair."""
        vocab_size = (self.model.architecture or {}).get("vocab_size")
        return DataSpec.model_construct(
            **dict(self.data), seed=self.seed, pairs=pairs, prompts=bool(self.train.rewards), vocab_size=vocab_size
        )


class TrainingJob(ModelJob):
    """A job that trains a model, once planning has filled in its defaults."""

    train: PlannedTrain

    @classmethod
    def of(cls, job: Job) -> Self:
        return super().of(job.model_copy(update={"train": PlannedTrain.model_construct(**dict(job.train))}))
