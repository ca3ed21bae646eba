"""Rewards: what an answer to a row is worth, by matches and by the user's functions."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from outlast.data.prompts import Prompt
from outlast.errors import InputError, OutlastError
from outlast.grading import matches
from outlast.grading.function_process import FunctionError, FunctionProcess, NoNumberError
from outlast.job.settings.matches import Pattern, Reward

PATIENCE_SECONDS = 60
_TRIED_ROWS = 4
_FITS_PATTERN = f"{matches.__name__}:fits_pattern"


class Rewards:
    def __init__(self, specs: Sequence[Reward], key: str) -> None:
        self._specs = specs
        self._key = key
        keys = {spec.code: f"{key}.{number}" for number, spec in enumerate(specs) if spec.code}
        if any(isinstance(spec.match, Pattern) for spec in specs):
            keys[_FITS_PATTERN] = key
        self._functions = FunctionProcess(keys) if keys else None
        self.names = ["reward", *(f"reward/{spec.label}" for spec in specs)]
        self.names += [f"reward/{spec.label}/timed_out" for spec in specs if spec.match == "math"]

    def __call__(self, prediction: str, reasoning: str, prompt: Prompt) -> dict[str, float]:
        """By `names`: the weighted sum, each reward by itself, and whether `math` ran out of time."""
        values = dict.fromkeys(self.names, 0.0)
        for spec in self._specs:
            name = f"reward/{spec.label}"
            if spec.code:
                values[name] = self._call(spec, spec.code, prediction, prompt.row, reasoning, prompt.place)
            elif isinstance(spec.match, Pattern):
                row = {"regex": spec.match.regex, "answer": self._reply_of(prompt)}
                values[name] = self._call(spec, _FITS_PATTERN, prediction, row, reasoning, prompt.place)
            else:
                judged = matches.judge_one(str(spec.match), prediction, self._reply_of(prompt), prompt.place, self._key)
                values[name] = float(judged["correct"])
                if judged.get("timed_out"):
                    values[f"{name}/timed_out"] = 1.0
                    where = _where(prompt.place, prediction)
                    logging.getLogger("outlast").warning(f"The reward {spec.label} ran out of time {where}, and is 0.")
            values["reward"] += spec.weight * values[name]
        return values

    def check(self, prompts: Iterator[Prompt]) -> None:
        """Every row must have a reply that each match can use. Functions are tried on the first few."""
        ways = [spec.match for spec in self._specs if isinstance(spec.match, str | Pattern)]
        try:
            for number, prompt in enumerate(prompts):
                for way in ways:
                    matches.built_in(way, [(prompt.place, self._reply_of(prompt))], self._key)
                if number < _TRIED_ROWS:
                    self(prompt.answer or "An answer.", "", prompt)
                    self("", "", prompt)
        except (OutlastError, ChildProcessError) as error:
            raise InputError(str(error), self._key) from None

    def _reply_of(self, prompt: Prompt) -> str:
        if prompt.answer is None:
            way_out = f"Add one, or use a function in {self._key}."
            raise InputError(f"{prompt.place}: the row has no reply to compare with. {way_out}", self._key)
        return prompt.answer

    def _call(
        self, spec: Reward, reference: str, prediction: str, row: dict[str, Any], reasoning: str, place: str
    ) -> float:
        assert self._functions
        reward = f"The reward {spec.label}"
        where = _where(place, prediction)
        try:
            value = self._functions.call(reference, prediction, row, reasoning, PATIENCE_SECONDS)
            if not math.isfinite(value):
                raise NoNumberError(value)
        except TimeoutError:
            raise OutlastError(f"{reward} took over {PATIENCE_SECONDS} s {where}. Give it a limit.") from None
        except FunctionError as error:
            raise OutlastError(f"{reward} fails {where}: {error}") from None
        except NoNumberError as error:
            raise OutlastError(f"{reward} gives {error} {where}. It must give a finite number.") from None
        except ChildProcessError as error:
            # No OutlastError: as after any crash or kill, another attempt may get further.
            raise ChildProcessError(f"{reward} crashed {where}: {error}.") from None
        return value


def _where(place: str, prediction: str) -> str:
    return f"on {place}, for the answer {prediction!r:.200}"
