import json

import pytest

from outlast.storage.envelope import decode, encode
from outlast.storage.hashed_files import digest
from outlast.storage.store import to_json

BODY = {"commit": {"step": 3, "name": ',"body":'}, "receipt": [1.5, None]}
RELEASED_RECEIPT = to_json({"checksum": digest(to_json(BODY).encode()), "receipt": BODY}).encode()


@pytest.mark.parametrize("sealed", [encode(BODY), RELEASED_RECEIPT], ids=["today's", "a receipt of 0.1.0"])
def test_a_body_is_believed_only_while_it_is_intact(sealed):
    assert decode(sealed, "file") == BODY
    changed = sealed.replace(b'"step":3', b'"step":4')
    assert json.loads(changed) and decode(changed, "file") is None
    assert all(decode(sealed[:length], "file") is None for length in range(len(sealed.strip())))
