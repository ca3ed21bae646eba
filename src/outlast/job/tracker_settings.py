"""The `trackers` section."""

from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from outlast.job.durations import Duration, Time
from outlast.job.section import Section


def _variable_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("must be the name of an environment variable, not its value")
    return name


Variable = Annotated[str, AfterValidator(_variable_name)]


def is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and "@" not in parts.netloc and all("!" <= letter <= "~" for letter in url)


class Wandb(Section):
    project: str = Field("outlast", pattern=r"^[^/\\#?%:]+$", max_length=128)
    """The W&B project."""
    entity: str | None = None
    """The W&B team or user. By default W&B's own."""
    layer_grad_norms: bool = False
    """Also report each layer's gradient norm."""


class Webhook(Section):
    url: str | None = None
    """Where to post the run's events. It is recorded in the run."""
    url_env: Variable | None = None
    """In place of `url`, the environment variable that holds a URL which is itself a secret."""
    secret_env: Variable = "OUTLAST_WEBHOOK_SECRET"
    """The environment variable that holds the key with which events are signed."""
    heartbeat: Time = Duration(60, "seconds")
    """The time between heartbeats."""

    @field_validator("url")
    @classmethod
    def _public(cls, url: str | None) -> str | None:
        if url is not None and ("?" in url or not is_web_address(url)):
            raise ValueError(
                "must be an http:// or https:// URL with no password or query, because it is recorded and shown. "
                "Put a secret URL in an environment variable, and name that in url_env"
            )
        return url

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("give either url or url_env")
        return self


def _switch_as_section(value: Any) -> Any:
    return {} if value is True else None if value is False else value


class Trackers(Section):
    wandb: Annotated[Wandb | None, BeforeValidator(_switch_as_section)] = None
    """Weights & Biases (the `wandb` extra). `true` takes the defaults."""
    tensorboard: Annotated[bool, BeforeValidator(lambda value: value == {} or value)] = False
    """Write TensorBoard files under `trackers/tensorboard` in the run folder (the `tensorboard` extra)."""
    webhook: Webhook | None = None
    """Post signed events of the run to a URL."""

    @property
    def names(self) -> list[str]:
        """Those that are switched on."""
        return [name for name, settings in self if settings]

    @property
    def secrets(self) -> list[str]:
        """The environment variables that the trackers need, and whose values must never be shown."""
        return [name for name in (self.webhook.secret_env, self.webhook.url_env) if name] if self.webhook else []
