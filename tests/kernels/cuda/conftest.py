import pytest
from support.t4 import as_on_a_t4


@pytest.fixture
def t4(monkeypatch):
    with as_on_a_t4(monkeypatch) as calls:
        yield calls
