"""The list of commands, their help, and completion."""

import subprocess

import typer
from support.runs import OUTLAST

from outlast import __version__
from outlast.cli.main import TASKS, build_app


def test_help_has_every_command_once_under_its_task_and_in_whole_sentences(command):
    commands = typer.main.get_command(build_app()).commands
    shown = " ".join(command("--help").split())
    assert sorted(name for names in TASKS.values() for name in names) == sorted(commands)
    for name, declared in commands.items():
        assert " ".join([name, *declared.help.split("\n\n")[0].split()]) in shown
    assert "... " not in command("user", "--help").partition("Commands:")[2].replace("\n", " ")
    assert command("--version") == f"outlast {__version__}\n"


def test_bash_completes_commands_flags_and_runs(tmp_path):
    (tmp_path / "runs/first/journal").mkdir(parents=True)
    script = """
        eval "$("$0" --show-completion)"
        try() { COMP_WORDS=(outlast "$@"); COMP_CWORD=$#; _outlast_completion "$0"; echo "${COMPREPLY[@]}"; }
        try stat; try status f; try rm --y
    """
    done = subprocess.run(["bash", "-c", script, *OUTLAST], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["status", "first", "--yes"], done.stderr
