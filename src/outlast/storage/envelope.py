"""JSON wrapped with a checksum and a format number, for whatever must not be believed once it is damaged."""

import json
from typing import Any

from outlast.errors import InputError
from outlast.storage.hashed_files import digest
from outlast.storage.store import to_json

FORMAT = 1
"""The version of the stored format. A file with a higher number was written by a newer outlast, and is refused."""


def encode(body: object) -> bytes:
    """Return one line of JSON that holds `body`, the checksum of the body's text, and the format number."""
    text = to_json(body).encode()
    return b'{"format":%d,"checksum":"%s","body":%s}\n' % (FORMAT, digest(text).encode(), text)


def decode(data: bytes, location: object) -> Any:
    """Return the body that `encode` wrapped, or None if the data is damaged.

    Data of a newer format raises an InputError that names `location`.
    """
    try:
        envelope = json.loads(data)
        version = int(envelope["format"])
    except (ValueError, KeyError, TypeError):
        return None
    if version > FORMAT:
        cause = f"{location} has format {version}, and this outlast reads up to format {FORMAT}."
        raise InputError(f"{cause} Upgrade outlast to open the run.")
    # The checksum covers the body's bytes as they were written, so they are cut out and not serialized again.
    body_text = data.partition(b',"body":')[2].removesuffix(b"\n")[:-1]
    if version != FORMAT or digest(body_text) != envelope.get("checksum"):
        return None
    return envelope.get("body")
