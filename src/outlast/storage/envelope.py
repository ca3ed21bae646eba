"""JSON under a checksum, for whatever must not be believed once it is damaged."""

import json
from typing import Any

from outlast.errors import InputError
from outlast.runs.journal.migrate import with_envelope
from outlast.runs.layout import FORMAT
from outlast.storage.hashed_files import digest
from outlast.storage.store import to_json


def encode(body: Any) -> bytes:
    text = to_json(body).encode()
    return b'{"format":%d,"checksum":"%s","body":%s}\n' % (FORMAT, digest(text).encode(), text)


def decode(data: bytes, place: object) -> Any:
    """The body, or None if it is damaged."""
    data = with_envelope(data)
    try:
        sealed = json.loads(data)
        version = int(sealed["format"])
    except (ValueError, KeyError, TypeError):
        return None
    if version > FORMAT:
        cause = f"{place} has format {version}, and this outlast reads up to format {FORMAT}."
        raise InputError(f"{cause} Upgrade outlast to open the run.")
    text = data.partition(b',"body":')[2].removesuffix(b"\n")[:-1]
    return sealed.get("body") if version == FORMAT and digest(text) == sealed.get("checksum") else None
