"""What may stand in a storage URL, which is recorded and shown."""

import re

# Azure writes the container where other URLs have a user's name.
_AZURE_CONTAINER = re.compile(
    r"\b(?:abfss?|az)://[\w$-]+@[\w-]+\.(?:dfs|blob)\.(?:core\.windows\.net|fabric\.microsoft\.com)(?![\w.:@-])"
)


def names_a_user(text: str) -> bool:
    """Whether a URL in the text has a user's name, a key or a password before its host."""
    return bool(re.search(r"://[^/\n]*@", _AZURE_CONTAINER.sub("", text)))
