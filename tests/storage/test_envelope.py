import json

from outlast.storage.envelope import decode, encode

BODY = {"commit": {"step": 3, "name": ',"body":'}, "receipt": [1.5, None]}


def test_a_body_is_believed_only_while_it_is_intact():
    data = encode(BODY)
    assert decode(data, "file") == BODY
    changed = data.replace(b'"step":3', b'"step":4')
    assert json.loads(changed) and decode(changed, "file") is None
    assert all(decode(data[:length], "file") is None for length in range(len(data.strip())))
