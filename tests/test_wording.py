"""A message names a flag to the command's user, and the argument for that flag to Python's."""

import pytest

import outlast
from outlast.errors import InputError
from outlast.wording import as_command, worded_for_python


@worded_for_python
def fail(message, *, to=None, port=0, column=None, format=None, ignore=(), parent=None, header: bool | None = None):
    raise InputError(message, "key")


@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        ("Name a new file with --to.", "Name a new file with `to`."),
        ("--to out.txt: name a local file.", 'to="out.txt": name a local file.'),
        ("--to takes a folder.", "`to` takes a folder."),
        ("Choose another with --port, or use --port 0.", "Choose another with `port`, or use port=0."),
        ("Say which, with --header or --no-header.", "Say which, with header=True or header=False."),
        ("Give --from runs/a@3 to go on.", 'Give parent="runs/a@3" to go on.'),
        ("Name another with --column.", "Name another with `column`."),
        (
            "Sure: --column completion=kind --column prompt=text --column 'prompt=the user'\"'\"'s note'.",
            'Sure: column={"completion": "kind", "prompt": ["text", "the user\'s note"]}.',
        ),
        ("Say --format 'prompt={a} {b}', or --ignore id.", 'Say format={"prompt": "{a} {b}"}, or ignore=["id"].'),
        ("  command line: seed was 1. Repeat the command.", "  overrides: seed was 1. Repeat the call."),
        ("The run's cell is 'go --to bed', in a/--to.", None),
        ("See outlast serve --port, and sbatch's --mem.", None),
    ],
)
def test_flags_become_the_functions_arguments_except_under_the_command(written, in_python):
    with pytest.raises(InputError) as raised:
        fail(written)
    assert (str(raised.value), raised.value.key) == (in_python or written, "key")
    with as_command(), pytest.raises(InputError) as raised:
        fail(written)
    assert str(raised.value) == written


def test_the_public_functions_are_worded_for_python():
    with pytest.raises(InputError, match=r"^`export` and `limit` go with runtime=True\."):
        outlast.verify("any", limit=1)
    with pytest.raises(InputError, match=r"^overrides: 'seed' is not key=value"):
        outlast.check({"model": {"pretrained": "a/b"}}, "seed")
