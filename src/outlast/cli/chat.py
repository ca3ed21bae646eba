"""`outlast chat`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import outlast
from outlast.cli.arguments import ExportName, RunName, SchemaFile, Step
from outlast.text import escape_control_characters

if TYPE_CHECKING:
    from outlast.inference.responses import TextDelta

app = typer.Typer()


@app.command()
def chat(
    run: RunName,
    step: Step = None,
    export: ExportName = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, and exit.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The longest answer.")] = 256,
    schema: SchemaFile = None,
) -> None:
    """Try a run's model: greedy answers through its chat template, printed as they come.

    \b
    Without --prompt, each line that you type is a turn of one conversation; Ctrl-D ends it.
    A model that has seen only running text continues your text instead.
      outlast chat my-run --step 0 --prompt "Who are you?"    before training
      outlast chat my-run --prompt "Who are you?"             after
    """
    from outlast.api.run import CUT_NOTE

    conversation = outlast.open(run).conversation(step=step, export=export, schema=schema)
    for text in _typed_lines(conversation.label) if prompt is None else [prompt]:
        printer = ReplyPrinter()
        reply = conversation.say(text, max_new_tokens, printer.show)
        printer.finish()
        if not reply.finished:
            print(CUT_NOTE, file=sys.stderr)


def _typed_lines(model_label: str) -> Iterator[str]:
    """Yield each line of standard input that is not blank. A terminal gets a greeting, a prompt and line editing."""
    prompt = ""
    if sys.stdin.isatty():
        import readline  # noqa: F401 (gives input() its line editing)

        print(f"This is {model_label}. Ctrl-D ends the conversation.")
        prompt = "\n> "
    while True:
        try:
            line = input(prompt)
        except EOFError:
            return
        if line.strip():
            yield line


class ReplyPrinter:
    """Prints one reply as it is generated: its reasoning on standard error, and its answer on standard output."""

    def __init__(self) -> None:
        self._is_in_reasoning = False

    def show(self, delta: "TextDelta") -> None:
        if delta.reasoning:
            print(escape_control_characters(delta.reasoning), end="", file=sys.stderr, flush=True)
            self._is_in_reasoning = True
        if delta.answer:
            self._end_reasoning()
            print(escape_control_characters(delta.answer), end="", flush=True)

    def finish(self) -> None:
        self._end_reasoning()
        print(flush=True)

    def _end_reasoning(self) -> None:
        if self._is_in_reasoning:
            print(file=sys.stderr, flush=True)
            self._is_in_reasoning = False
