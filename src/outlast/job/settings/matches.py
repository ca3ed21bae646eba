"""How an answer is judged, in a `generate` eval and as a reward."""

import re
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import BeforeValidator, model_validator

from outlast.job.settings.section import Name, Section

LEARNING_STEPS = "learning_steps"
"""The metric that counts the steps in which `train.rewards` gave a gradient. A run fails if it ends at 0."""


class Pattern(Section):
    regex: str
    """Its first group, or else its whole match, is taken from the output and from the row's answer."""

    @pydantic.field_validator("regex")
    @classmethod
    def _compiles(cls, regex: str) -> str:
        try:
            re.compile(regex)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return regex


class Function(Section):
    function: str
    """`file.py:name` or `module:name`. `name(prediction, row)` returns a number, or a dict of numbers. It may take
    `reasoning` too."""


Way = Literal["exact", "last_number", "math", "label", "json", "none"]


def _known_match(match: Any) -> Any:
    if not isinstance(match, dict | Pattern | Function) and match not in get_args(Way):
        ways = f"{', '.join(get_args(Way))}, {{regex: PATTERN}} or {{function: FILE.py:NAME}}"
        raise ValueError(f"{match!r} is no way to match. Write {ways}")
    if isinstance(match, dict):  # so that a mistake is not told as one of the other kind
        return (Function if "function" in match else Pattern).model_validate(match)
    return match


Match = Annotated[Pattern | Function | Way, BeforeValidator(_known_match)]


class Reward(Section):
    match: Match | None = None
    """1 if the answer matches the row's reply in [that way](evals.md#generate), and else 0."""
    function: str | None = None
    """`file.py:name` or `module:name`. `name(prediction, row)` returns a number. It may take `reasoning` too."""
    weight: float = 1
    """What it is multiplied by in the sum of the rewards."""
    name: Name | None = None
    """Its metric is `reward/<name>`. By default the match's or the function's name."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.match is None) == (self.function is None) or self.match == "none":
            raise ValueError("a reward has a match, such as last_number, or else a function")
        return self

    @property
    def code(self) -> str | None:
        return self.match.function if isinstance(self.match, Function) else self.function

    @property
    def label(self) -> str:
        return (
            self.name
            or (self.code or "").rpartition(":")[2]
            or (self.match if isinstance(self.match, str) else "regex")
        )


def _distinct(rewards: list[Reward]) -> list[Reward]:
    if len({reward.label for reward in rewards}) < len(rewards):
        raise ValueError("two rewards have the same name. Give one of them a name of its own")
    return rewards


Rewards = Annotated[list[Reward], pydantic.AfterValidator(_distinct)]
