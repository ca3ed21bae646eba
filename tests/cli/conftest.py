import pytest
from support.commands import Command


@pytest.fixture
def project(tmp_path):
    """The folder that commands run in. A module with a shared run has its own."""
    return tmp_path


@pytest.fixture
def command(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    return Command(monkeypatch, capsys)
