"""Keeping the environment's secrets out of what is stored and shown."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from urllib.parse import unquote

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|CREDENTIALS?|KEY|APIKEY|PASSPHRASE|SAS|DSN)(_|$)"
    r"|PASSWORD|PASSWD|CONN(ECTION)?_?STR"
    r"|(DB|DATABASE|SQL|POSTGRES|MONGO|REDIS|SMTP)_(PASS|PWD)$",
    re.IGNORECASE,
)
# Shorter values, such as `1` or `true`, would mask ordinary text.
_SHORTEST = 6
_FIELDS = "AccountKey|SharedAccessKey|SharedAccessSignature|AccessKey|ClientSecret|Password|Passwd"
_QUOTED = r"""\{(?:[^}\n]|\}\})+\}|"[^"\n]+"|'[^'\n]+'"""
# Where a connection string holds its secret. Each form's last group is that secret.
_FORMS = (
    # A URL's password, which may itself hold an @ or a /: postgresql://user:password@host. A port is none.
    r"(://)[^/\s:\[]*:(?!\d+[/,;'\"])((?:(?!://)\S){1,512})(?=@)",
    # A token in place of a user's name: https://token@host
    r"(https://)([\w.~%-]{20,})(?=@)",
    # A field of Azure's, ODBC's, JDBC's or libpq's strings: AccountKey=...; Password={...}
    rf"(\b(?:{_FIELDS})=)({_QUOTED}|[^;\s'\"]+)",
    # ODBC's short name is also the shell's for the working folder, so it counts only among other fields.
    rf"(; ?Pwd=)({_QUOTED}|[^;\s'\"]+)",
    rf"(\bPwd=)({_QUOTED}|[^;\s'\"]+)(?=; ?\w+=)",
    # The signature of a SAS token or of a presigned URL.
    r"((?:^|[?&=])(?:sig|X-Amz-Signature|X-Amz-Security-Token|X-Goog-Signature)=)([^&;\s'\"]{12,})",
)
_PATTERNS = [re.compile(form, re.IGNORECASE | re.MULTILINE) for form in _FORMS]
# In a variable, and not in running text, a field is known to go on to the next semicolon, spaces and all.
_WHOLE_FIELD = re.compile(rf"(; ?(?:{_FIELDS}|Pwd) *= *)({_QUOTED}|[^;\n]+)", re.IGNORECASE)


def looks_secret(name: str, value: str = "") -> bool:
    """Whether a variable's name suggests a secret, or its value is a connection string with one."""
    return bool(_SECRET_NAME.search(name)) or any(_secret_parts(value))


def masker(environment: Mapping[str, str], names: Iterable[str] = ()) -> Callable[[str], str]:
    """A function that hides the values of the variables in `names`, and whatever else `looks_secret`.

    The secret part of a variable's connection string is also hidden where it is printed alone.
    """
    secrets: set[str] = set()
    for name in {*names, *filter(looks_secret, environment)}:
        secrets.update(environment.get(name, "").splitlines())
    for value in environment.values():
        secrets.update(_secret_parts(value))
    longest_first = sorted((secret for secret in secrets if len(secret) >= _SHORTEST), key=len, reverse=True)
    known = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def mask(text: str) -> str:
        text = known.sub("***", text)
        for pattern in _PATTERNS:
            text = pattern.sub(r"\1***", text)
        return text

    return mask


def _secret_parts(value: str) -> Iterator[str]:
    """Each secret of a connection string, as it is written there and as a program that has parsed it would print it."""
    for pattern in (*_PATTERNS, _WHOLE_FIELD):
        for found in pattern.finditer(value):
            secret = found[2]
            if re.fullmatch(_QUOTED, secret):
                secret = secret[1:-1]
            yield from (secret, unquote(secret), secret.replace("}}", "}"), re.split("[&@]", secret)[0])
