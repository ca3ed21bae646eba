"""The `trackers` section."""

import os
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from outlast.errors import InputError
from outlast.job.durations import Duration, Time
from outlast.job.settings.section import Section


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
    return has_host and "@" not in parts.netloc and all("!" <= char <= "~" for char in url)


class Tracker(Section):
    @property
    def secrets(self) -> list[str]:
        """The environment variables that it needs, and whose values must never be shown."""
        return []

    def check_environment(self) -> None:
        """Raises InputError if those are not as it needs them."""


class Wandb(Tracker):
    project: str = Field("outlast", pattern=r"^[^/\\#?%:]+$", max_length=128)
    """The W&B project."""
    entity: str | None = None
    """The W&B team or user. By default W&B's own."""
    layer_grad_norms: bool = False
    """Also report each layer's gradient norm."""


class Webhook(Tracker):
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

    @property
    def secrets(self) -> list[str]:
        return [name for name in (self.secret_env, self.url_env) if name]

    def check_environment(self) -> None:
        for key, variable in (
            ("trackers.webhook.secret_env", self.secret_env),
            ("trackers.webhook.url_env", self.url_env),
        ):
            if variable and not os.environ.get(variable):
                # A secret pasted in place of its variable's name must not be repeated.
                shown = variable if variable.isupper() else "a variable"
                raise InputError(f"{key} names {shown}, which is not set. Export it.", key)
        if self.url_env and not is_web_address(os.environ[self.url_env]):
            problem = f"{self.url_env} must hold an http:// or https:// URL, in ASCII, with no space and no user name."
            raise InputError(problem, "trackers.webhook.url_env")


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
    def sections(self) -> list[Tracker]:
        return [settings for _, settings in self if isinstance(settings, Tracker)]

    @property
    def secrets(self) -> list[str]:
        return [name for settings in self.sections for name in settings.secrets]

    @property
    def layer_grad_norms(self) -> bool:
        return any(getattr(settings, "layer_grad_norms", False) for settings in self.sections)
