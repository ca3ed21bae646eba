"""The `trackers` section: other tools that receive a run's metrics and events."""

import os
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from outlast.errors import InputError
from outlast.job.durations import Duration, Time
from outlast.job.settings.section import Section


def _require_variable_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("must be the name of an environment variable, not its value")
    return name


Variable = Annotated[str, AfterValidator(_require_variable_name)]


def is_web_address(url: str) -> bool:
    """Return whether `url` is an http or https URL in printable ASCII, with a host and without a user's name."""
    try:
        parts = urlsplit(url)
        has_host = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and "@" not in parts.netloc and all("!" <= char <= "~" for char in url)


class Tracker(Section):
    """The settings of one tracker."""

    @property
    def secrets(self) -> list[str]:
        """The environment variables that the tracker needs, and whose values must never be shown."""
        return []

    def check_environment(self) -> None:
        """Raise `InputError` if a variable that the tracker needs is missing or malformed."""


class Wandb(Tracker):
    project: str = Field("outlast", pattern=r"^[^/\\#?%:]+$", max_length=128)
    """The W&B project to log to."""
    entity: str | None = None
    """The W&B team or user that owns the project. The default is the one that W&B chooses."""
    layer_grad_norms: bool = False
    """Whether to report each layer's gradient norm too."""


class Webhook(Tracker):
    url: str | None = None
    """The URL to post the run's events to. It is recorded in the run."""
    url_env: Variable | None = None
    """The environment variable that holds the URL. Use this in place of `url` if the URL is itself a secret."""
    secret_env: Variable = "OUTLAST_WEBHOOK_SECRET"
    """The environment variable that holds the key with which events are signed."""
    heartbeat: Time = Duration(60, "seconds")
    """The time between two heartbeat events."""

    @field_validator("url")
    @classmethod
    def _check_url_holds_no_secret(cls, url: str | None) -> str | None:
        if url is not None and ("?" in url or not is_web_address(url)):
            raise ValueError(
                "must be an http:// or https:// URL with no password or query, because it is recorded and shown. "
                "Put a secret URL in an environment variable, and name that in url_env"
            )
        return url

    @model_validator(mode="after")
    def _check_url_or_variable(self) -> Self:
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
    """Read `true` as a section with its defaults, and `false` as no section."""
    if isinstance(value, bool):
        return {} if value else None
    return value


def _empty_section_as_true(value: Any) -> Any:
    return True if value == {} else value


class Trackers(Section):
    wandb: Annotated[Wandb | None, BeforeValidator(_switch_as_section)] = None
    """Logs the run to Weights & Biases, which needs the `wandb` extra. `true` takes the defaults."""
    tensorboard: Annotated[bool, BeforeValidator(_empty_section_as_true)] = False
    """Writes TensorBoard files under `trackers/tensorboard` in the run folder, which needs the `tensorboard` extra."""
    webhook: Webhook | None = None
    """Posts the run's events to a URL, signed."""

    @property
    def names(self) -> list[str]:
        """The names of the trackers that are switched on."""
        return [name for name, settings in self if settings]

    @property
    def sections(self) -> list[Tracker]:
        """The settings of the trackers that are switched on and have any."""
        return [settings for _, settings in self if isinstance(settings, Tracker)]

    @property
    def secrets(self) -> list[str]:
        return [name for settings in self.sections for name in settings.secrets]

    @property
    def layer_grad_norms(self) -> bool:
        """Whether any tracker asks for each layer's gradient norm."""
        return any(getattr(settings, "layer_grad_norms", False) for settings in self.sections)
