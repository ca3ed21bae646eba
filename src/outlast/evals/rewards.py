"""Rewards: what an answer to a row is worth, by matches and by the user's functions."""

import copy
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real

import numpy as np

from outlast.data.prompts import Prompt
from outlast.errors import InputError, OutlastError
from outlast.evals import matches
from outlast.job.match_settings import Pattern, Reward
from outlast.job.user_code import load_function

PATIENCE_SECONDS = 60
_TRIED_ROWS = 4


class _Hung(BaseException):
    """A reward's own `except Exception` must not turn it into a number."""


class Rewards:
    def __init__(self, specs: Sequence[Reward], key: str) -> None:
        self._specs, self._key = specs, key
        self._functions = {it.label: load_function(it.code, f"{key}.{n}") for n, it in enumerate(specs) if it.code}
        self.names = ["reward", *(f"reward/{spec.label}" for spec in specs)]

    def __call__(self, prediction: str, prompt: Prompt) -> dict[str, float]:
        """By `names`: the weighted sum, and each by itself."""
        values = [self._one(spec, prediction, prompt) for spec in self._specs]
        total = sum(spec.weight * value for spec, value in zip(self._specs, values, strict=True))
        return dict(zip(self.names, [total, *values], strict=True))

    def check(self, prompts: Iterator[Prompt]) -> None:
        """Every row must have a reply that each match can use. Functions are tried on the first few."""
        for number, prompt in enumerate(prompts):
            said = (prompt.answer or "An answer.", "") if number < _TRIED_ROWS else ("",)
            try:
                for spec in (each for each in self._specs if number < _TRIED_ROWS or not each.code):
                    for prediction in said:
                        self._one(spec, prediction, prompt)
            except OutlastError as error:
                raise InputError(str(error), self._key) from None

    def _one(self, spec: Reward, prediction: str, prompt: Prompt) -> float:
        judge: Callable[[], object]
        if spec.code:
            judge = partial(self._functions[spec.label], prediction, copy.deepcopy(prompt.row))
        else:
            assert isinstance(spec.match, str | Pattern)
            judge = partial(matches.is_right, spec.match, prediction, prompt.answer, prompt.place, self._key)
        where = f"on {prompt.place}, for the answer {prediction!r:.200}"
        try:
            with _limited(PATIENCE_SECONDS):
                value = judge()
        except _Hung:
            raise OutlastError(
                f"The reward {spec.label} took over {PATIENCE_SECONDS} s {where}. Give it a limit."
            ) from None
        except (Exception, SystemExit) as error:  # the user's code can raise anything
            if isinstance(error, InputError):
                raise
            raise OutlastError(f"The reward {spec.label} fails {where}: {type(error).__name__}: {error}") from error
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise OutlastError(f"The reward {spec.label} gives {value!r:.80} {where}. It must give a finite number.")
        return float(value)


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    def interrupt(_number: int, _frame: object) -> None:
        raise _Hung

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler, timer = signal.signal(signal.SIGALRM, interrupt), signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
