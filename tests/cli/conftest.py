import io
import sys

import pytest

from outlast.cli.main import main


@pytest.fixture
def outlast(project, monkeypatch, capsys):
    """The command, in this process and in the project's folder: its output, or for a failure its message."""
    monkeypatch.chdir(project)

    def command(*arguments, status=0, typed=""):
        monkeypatch.setattr(sys, "argv", ["outlast", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.err if status else printed.out

    return command
