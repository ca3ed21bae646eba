"""The settings that say how an answer is judged, in a `generate` eval and as a reward."""

import re
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import BeforeValidator, model_validator

from outlast.job.settings.section import Name, Section

LEARNING_STEPS = "learning_steps"
"""The metric that counts the steps in which `train.rewards` gave a gradient. A run fails if it ends at 0."""


class Pattern(Section):
    """A match that compares the part of an answer which a regular expression finds."""

    regex: str
    """A regular expression. Its first group, or else its whole match, is taken from both the model's output and the
    row's answer, and the two are compared."""

    @pydantic.field_validator("regex")
    @classmethod
    def _check_regex(cls, regex: str) -> str:
        try:
            re.compile(regex)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return regex


class Function(Section):
    """A match that the user's own function decides."""

    function: str
    """Your function, as `file.py:name` or `module:name`, or from Python the function itself. It is called with
    `(prediction, row)`, and with `reasoning` if it takes that, and returns a number or a dict of numbers."""


MatchName = Literal["exact", "last_number", "math", "label", "json", "none"]
"""The names of the built-in matches."""


def _known_match(match: Any) -> Any:
    """Refuse a match that is neither a built-in name nor a section, and say what may be written."""
    if not isinstance(match, dict | Pattern | Function) and match not in get_args(MatchName):
        ways = f"{', '.join(get_args(MatchName))}, {{regex: PATTERN}} or {{function: FILE.py:NAME}}"
        raise ValueError(f"{match!r} is no way to match. Write {ways}")
    if isinstance(match, dict):
        # Left to the union, a mistake in one kind of section would be reported as a mistake in the other.
        section = Function if "function" in match else Pattern
        return section.model_validate(match)
    return match


Match = Annotated[Pattern | Function | MatchName, BeforeValidator(_known_match)]


class Reward(Section):
    """One term of the reward that a sampled answer gets."""

    match: Match | None = None
    """The reward is 1 if the answer matches the row's reply in [this way](matches.md), and otherwise 0."""
    function: str | None = None
    """Your function, as `file.py:name` or `module:name`, or from Python the function itself. It is called with
    `(prediction, row)`, and with `reasoning` if it takes that, and returns a number."""
    weight: float = 1
    """The factor by which this reward is multiplied in the sum of the rewards."""
    name: Name | None = None
    """The reward is reported as the metric `reward/<name>`. The default is the name of the match or the function."""

    @model_validator(mode="after")
    def _check_match_or_function(self) -> Self:
        if (self.match is None) == (self.function is None) or self.match == "none":
            raise ValueError("a reward has a match, such as last_number, or else a function")
        return self

    @property
    def function_path(self) -> str | None:
        """The `file.py:name` or `module:name` of the reward's function, or None for a built-in match or a regex."""
        return self.match.function if isinstance(self.match, Function) else self.function

    @property
    def label(self) -> str:
        """The name under which the reward is reported."""
        function_name = (self.function_path or "").rpartition(":")[2]
        match_name = self.match if isinstance(self.match, str) else "regex"
        return self.name or function_name or match_name


def _require_distinct_names(rewards: list[Reward]) -> list[Reward]:
    if len({reward.label for reward in rewards}) < len(rewards):
        fix = 'Give one of them a name of its own, as in {"function": ..., "name": "short"}'
        raise ValueError(f"two rewards have the same name. {fix}")
    return rewards


Rewards = Annotated[list[Reward], pydantic.AfterValidator(_require_distinct_names)]
