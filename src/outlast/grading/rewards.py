"""Rewards: what an answer to a row is worth, by built-in matches and by the user's functions."""

import logging
import math
from collections.abc import Iterable, Sequence

from outlast.data.prompting.prompts import Prompt
from outlast.errors import InputError, OutlastError
from outlast.grading import matches
from outlast.grading.function_process import FunctionError, FunctionProcess, NotANumberError
from outlast.grading.matches.base import Reference
from outlast.job.settings.matches import Pattern, Reward
from outlast.job.user_code import HOW_FUNCTIONS_ARE_CALLED
from outlast.storage.records import Json

TIMEOUT_SECONDS = 60
"""How long a reward function may take for one answer."""
_TRIAL_ROWS = 4
_REGEX_REWARD = f"{matches.__name__}:{matches.regex_reward.__name__}"

log = logging.getLogger("outlast")


class Rewards:
    """A job's list of rewards, as a function of one answer. Functions and regexes run in a process of their own."""

    def __init__(self, specs: Sequence[Reward], key: str) -> None:
        """`key` is the setting that lists the rewards, for error messages."""
        self._specs = specs
        self._key = key
        function_keys = {spec.function_path: f"{key}.{index}" for index, spec in enumerate(specs) if spec.function_path}
        if any(isinstance(spec.match, Pattern) for spec in specs):
            function_keys[_REGEX_REWARD] = key
        self._process = FunctionProcess(function_keys) if function_keys else None
        self.names = ["reward", *(f"reward/{spec.label}" for spec in specs)]
        self.names += [f"reward/{spec.label}/timed_out" for spec in specs if spec.match == "math"]

    def __call__(self, prediction: str, reasoning: str, prompt: Prompt) -> dict[str, float]:
        """Return an answer's rewards, keyed by `names`.

        `reward` is the weighted sum, and `reward/NAME` is each reward before its weight. For a `math` match,
        `reward/NAME/timed_out` is 1 if the comparison ran out of time.
        """
        values = dict.fromkeys(self.names, 0.0)
        for spec in self._specs:
            name = f"reward/{spec.label}"
            if spec.function_path:
                values[name] = self._call_function(
                    spec, spec.function_path, prediction, prompt.row, reasoning, prompt.place
                )
            elif isinstance(spec.match, Pattern):
                row = {"regex": spec.match.regex, "answer": self._reference_of(prompt).answer}
                values[name] = self._call_function(spec, _REGEX_REWARD, prediction, row, reasoning, prompt.place)
            else:
                verdict = matches.judge_one(str(spec.match), prediction, self._reference_of(prompt), self._key)
                values[name] = float(verdict["correct"])
                if verdict.get("timed_out"):
                    values[f"{name}/timed_out"] = 1.0
                    where = _describe_answer(prompt.place, prediction)
                    log.warning(f"The reward {spec.label} ran out of time {where}, and is 0.")
            values["reward"] += spec.weight * values[name]
        return values

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Raise InputError, before any training, if the rewards cannot score these rows.

        Every row must have a reference answer that each match can use. Functions are tried on the first few rows only.
        """
        match_kinds = [spec.match for spec in self._specs if isinstance(spec.match, str | Pattern)]
        try:
            for index, prompt in enumerate(prompts):
                for kind in match_kinds:
                    matches.make_match(kind, [self._reference_of(prompt)], self._key)
                if index < _TRIAL_ROWS:
                    self(prompt.answer or "An answer.", "", prompt)
                    self("", "", prompt)
        except (InputError, ChildProcessError) as error:
            raise InputError(str(error), self._key) from None
        except OutlastError as error:
            has_function = any(spec.function_path for spec in self._specs)
            message = f"{error}\n{HOW_FUNCTIONS_ARE_CALLED}" if has_function else str(error)
            raise InputError(message, self._key) from None

    def _reference_of(self, prompt: Prompt) -> Reference:
        if prompt.answer is None:
            fix = f"Add one, or use a function in {self._key}."
            raise InputError(f"{prompt.place}: the row has no reply to compare with. {fix}", self._key)
        return Reference(prompt.place, prompt.answer)

    def _call_function(
        self, spec: Reward, function: str, prediction: str, row: Json, reasoning: str, place: str
    ) -> float:
        """Return the number that a reward function gives, or raise an error that names the reward, row and answer."""
        assert self._process
        reward = f"The reward {spec.label}"
        where = _describe_answer(place, prediction)
        try:
            value = self._process.call(function, prediction, row, reasoning, TIMEOUT_SECONDS)
            if not math.isfinite(value):
                raise NotANumberError(value)
        except TimeoutError:
            raise OutlastError(f"{reward} took over {TIMEOUT_SECONDS} s {where}. Give it a limit.") from None
        except FunctionError as error:
            raise OutlastError(f"{reward} fails {where}: {error}") from None
        except NotANumberError as error:
            raise OutlastError(f"{reward} gives {error} {where}. It must give a finite number.") from None
        except ChildProcessError as error:
            # An OutlastError would fail the run. As after any other crash or kill, another attempt may get further.
            raise ChildProcessError(f"{reward} crashed {where}: {error}.") from None
        return value


def _describe_answer(place: str, prediction: str) -> str:
    return f"on {place}, for the answer {prediction!r:.200}"
