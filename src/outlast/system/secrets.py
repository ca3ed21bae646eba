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
_SHORTEST_SECRET = 6
_FIELDS = "AccountKey|SharedAccessKey|SharedAccessSignature|AccessKey|ClientSecret|Password|Passwd"
_QUOTED = r"""\{(?:[^}\n]|\}\})+\}|"[^"\n]+"|'[^'\n]+'"""
# The places where a connection string holds a secret. In each pattern, group 2 is the secret and group 1 precedes it.
_FORMS = (
    # A URL's password, which may itself hold an @ or a /: postgresql://user:password@host. A port is not one.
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
# In a variable's value, unlike in running text, a field is known to reach the next semicolon, spaces included.
_WHOLE_FIELD = re.compile(rf"(; ?(?:{_FIELDS}|Pwd) *= *)({_QUOTED}|[^;\n]+)", re.IGNORECASE)
# Azure writes the container's name where other URLs have a user's name.
_AZURE_CONTAINER = re.compile(
    r"\b(?:abfss?|az)://[\w$-]+@[\w-]+\.(?:dfs|blob)\.(?:core\.windows\.net|fabric\.microsoft\.com)(?![\w.:@-])"
)


def has_url_credentials(text: str) -> bool:
    """Return whether a URL in the text has a user's name, a key or a password before its host."""
    return bool(re.search(r"://[^/\n]*@", _AZURE_CONTAINER.sub("", text)))


def looks_secret(name: str, value: str = "") -> bool:
    """Return whether a variable's name suggests a secret, or its value is a connection string that holds a secret."""
    return bool(_SECRET_NAME.search(name)) or any(_secret_parts(value))


def masker(environment: Mapping[str, str], names: Iterable[str] = ()) -> Callable[[str], str]:
    """Return a function that replaces the secrets in a text by `***`.

    It hides the values of the variables in `names` and of those whose names look secret, and the secret part of any
    connection string. The secret of a connection string in `environment` is also hidden where it is printed alone.
    """
    secrets: set[str] = set()
    for name in {*names, *filter(looks_secret, environment)}:
        secrets.update(environment.get(name, "").splitlines())
    for value in environment.values():
        secrets.update(_secret_parts(value))
    longest_first = sorted((secret for secret in secrets if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)
    matches_nothing = "(?!)"
    known_secrets = re.compile("|".join(map(re.escape, longest_first)) or matches_nothing)

    def mask(text: str) -> str:
        text = known_secrets.sub("***", text)
        for pattern in _PATTERNS:
            text = pattern.sub(r"\1***", text)
        return text

    return mask


def _secret_parts(value: str) -> Iterator[str]:
    """Yield each secret of a connection string, both as written and as a program might print it after parsing."""
    for pattern in (*_PATTERNS, _WHOLE_FIELD):
        for found in pattern.finditer(value):
            secret = found[2]
            if re.fullmatch(_QUOTED, secret):
                secret = secret[1:-1]
            yield secret
            yield unquote(secret)
            yield secret.replace("}}", "}")  # ODBC doubles a closing brace inside braces.
            yield re.split("[&@]", secret)[0]
