import pytest

from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.messages import Progress, Receipt
from outlast.runs.manifest import read_receipt
from outlast.storage.envelope import encode
from outlast.storage.hashed_files import digest
from outlast.storage.store import open_store, to_json

RECEIPT = Receipt(CheckpointCommitted(step=3, name=',"body":'), {"receipt": [1.5, None]}, Progress())
RELEASED = to_json({"checksum": digest(to_json(RECEIPT).encode()), "receipt": RECEIPT}).encode()


@pytest.mark.parametrize("data", [encode(RECEIPT), RELEASED], ids=["today's", "of 0.1.0"])
def test_a_receipt_is_believed_only_while_it_is_intact(data, tmp_path):
    store = open_store(tmp_path)

    def read(contents):
        (tmp_path / "receipt").write_bytes(contents)
        return read_receipt(store, "receipt")

    assert read_receipt(store, "receipt") is None
    assert read(data) == RECEIPT
    assert read(data.replace(b'"step":3', b'"step":4')) is None
    assert all(read(data[:length]) is None for length in range(len(data.strip())))
