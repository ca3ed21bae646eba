"""Keeping the environment's secrets out of what is stored and shown."""

import re
from collections.abc import Callable, Iterable, Mapping

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|KEY|APIKEY)(_|$)", re.I)
# Shorter values, such as `1` or `true`, would mask ordinary text.
_SHORTEST = 6


def looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def masker(environment: Mapping[str, str], names: Iterable[str] = ()) -> Callable[[str], str]:
    """A function that hides the values of the variables in `names`, and of those whose name suggests a secret."""
    names = {*names, *filter(looks_secret, environment)}
    values = {line for name in names for line in environment.get(name, "").splitlines() if len(line) >= _SHORTEST}
    known = [re.escape(value) for value in sorted(values, key=len, reverse=True)]
    pattern = re.compile("|".join([*known, r"(?<=://)[^/@\s:]+:[^/@\s]+(?=@)"]))
    return lambda text: pattern.sub("***", text)
