"""`outlast eval`, `chat`, `predict` and `diff`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from outlast.cli.arguments import AsJson, ExportName, JobFile, Overrides, RunName, Step
from outlast.cli.text import print_table
from outlast.errors import InputError
from outlast.storage.store import to_json
from outlast.text import counted, score_text

app = typer.Typer()

Side = Annotated[str, typer.Argument(help="A step (0 is the starting model), or an export's name.")]


@app.command("eval")
def evaluate(
    job_file: JobFile,
    overrides: Overrides = None,
    model: Annotated[
        str | None, typer.Option(metavar="FOLDER_OR_NAME", help="A model or adapter folder, a run, or a hub name.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a job's evals on a model, with no training and no run folder.

    \b
    By default the model is the job's model.pretrained. With --model, the job file needs only its evals:
      outlast eval job.yaml --model runs/job/exports/small
      outlast eval job.yaml evals.copa.limit=20 --json
    """
    from outlast.job.loader import read_job
    from outlast.job.paths import absolute
    from outlast.job.yaml_files import parse_yaml, read_text

    model = model and absolute(model, "model", Path.cwd())
    tree = parse_yaml(read_text(job_file), str(job_file))[0]
    lacks_model = isinstance(tree, dict) and not tree.get("model")
    named = [f"model.pretrained={json.dumps(model)}"] if model and lacks_model else []
    job = read_job(job_file, named + (overrides or []))

    from outlast.api import eval_scores

    try:
        scores = eval_scores.evaluate(job, model)
    except InputError as error:
        raise error if error.key == "--model" else job.located(error) from None
    for name, spec in job.evals.items():
        skipped = [f"skipped: a {spec.type} eval takes a run's checkpoint."] * (spec.type in ("python", "command"))
        for note in scores[name].notes if name in scores else skipped:
            print(f"{name}: {note}", file=sys.stderr)
    if as_json:
        print(json.dumps(json.loads(to_json({name: scored.metrics for name, scored in scores.items()}))))
        return
    rows = [
        (f"{name}/{metric}", str(scored.spread[metric]["rows"]), score_text(value, scored.spread[metric]))
        for name, scored in scores.items()
        for metric, value in scored.metrics.items()
    ]
    print_table([("metric", "rows", "score ± standard error"), *rows])


@app.command()
def chat(
    run: RunName,
    step: Step = None,
    export: ExportName = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, and exit.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The longest answer.")] = 256,
) -> None:
    """Try a run's model: greedy answers through its chat template, printed as they come.

    \b
    Without --prompt, each line that you type is a turn of one conversation; Ctrl-D ends it.
    A model that has seen only running text continues your text instead.
      outlast chat my-run --step 0 --prompt "Who are you?"    before training
      outlast chat my-run --prompt "Who are you?"             after
    """
    from outlast.runs.views.reader import open_run

    if export and step is not None:
        raise InputError("Give --step or --export, not both: an export is of one step.")
    opened = open_run(run)

    from outlast.api.chat_session import Chat
    from outlast.api.run_models import LoadedModel

    with ExitStack() as stack:
        speaker = LoadedModel(opened, stack, step, export)
        session = Chat(speaker)
    at_terminal = prompt is None and sys.stdin.isatty()
    if at_terminal:
        import readline  # noqa: F401 (gives input() its line editing)

        print(f"This is {speaker.label}. Ctrl-D ends the conversation.")
    while True:
        try:
            text = input("\n> " * at_terminal) if prompt is None else prompt
        except EOFError:
            return
        if (text.strip() or prompt is not None) and not session.answer(text, max_new_tokens).finished:
            print("[cut at --max-new-tokens, or at the model's limit]", file=sys.stderr)
        if prompt is not None:
            return


@app.command()
def predict(
    run: RunName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows with the columns that the job reads.")],
    to: Annotated[Path, typer.Option(metavar="OUT", help="A new .jsonl or .csv file.")],
    step: Step = None,
    export: ExportName = None,
    model: Annotated[
        str | None, typer.Option(metavar="FOLDER_OR_NAME", help="Another model or adapter, in place of the run's.")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The longest answer. By default as long as a training row, or 256."),
    ] = None,
    column: Annotated[str, typer.Option(metavar="NAME", help="The column for the answers.")] = "prediction",
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The encoding of FILE, such as cp1252.")] = "utf-8",
    skip_bad_rows: Annotated[
        bool,
        typer.Option("--skip-bad-rows", help="Give no answer to a row that is empty or cannot be read, and go on."),
    ] = False,
) -> None:
    """Answer every row of a file, through the job's format, system prompt and chat template.

    \b
    OUT has the file's rows in their order, each with its greedy answer. After a kill, repeat the command.
      outlast predict my-run new.csv --to labelled.csv
      outlast predict my-run new.jsonl --to answers.jsonl --export small
    """
    from outlast.data.readers.decoding import checked_encoding
    from outlast.job.paths import absolute
    from outlast.runs.views.reader import open_run

    encoding = checked_encoding(encoding)
    if sum(each is not None for each in (step, export, model)) > 1:
        raise InputError("Give only one of --step, --export and --model.")
    if to.suffix.lower() not in (".jsonl", ".ndjson", ".csv") or to.parts[0].endswith(":"):
        raise InputError(f"--to {to}: name a local file that ends in .jsonl or .csv.")
    opened = open_run(run)

    from outlast.api.predictions import predict as predicting
    from outlast.api.run_models import LoadedModel

    with ExitStack() as stack:
        speaker = LoadedModel(opened, stack, step, export, model and absolute(model, "model", Path.cwd()))
        request = predicting.Request(
            absolute(file, "data", Path.cwd()), encoding, to, column, max_new_tokens, skip_bad_rows
        )
        count = predicting.predict(opened, speaker, request)
    print(f"Wrote {to}: {counted(count, 'row')}, answered by {speaker.label}.")


@app.command()
def diff(
    run: RunName,
    a: Side,
    b: Side,
    only: Annotated[str | None, typer.Option("--eval", metavar="NAME", help="Only this eval.")] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="Rows to show for each eval; --json has all.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Show the rows that two checkpoints or exports answer differently.

    \b
    It reads the predictions that the run stored, so it loads no model.
      outlast diff my-run 0 200                    what training changed
      outlast diff my-run model small --eval copa  what quantizing changed
    """
    from outlast.api.diff_report import differing, report
    from outlast.runs.views.reader import open_run

    opened = open_run(run)
    evals = opened.settings["evals"]
    kinds = {name: spec["type"] for name, spec in evals.items() if spec["type"] not in ("python", "command")}
    if not kinds or only not in (None, *kinds):
        names = ", ".join(kinds) or "none"
        raise InputError(f"{opened.path} has no eval {only or 'that stores rows'}. It has: {names}.")
    found, problems = {}, []
    for name in [only] if only else kinds:
        try:
            sides = [(int(side), None) if side.isdecimal() else (None, side) for side in (a, b)]
            found[name] = [opened.predictions(name, *side) for side in sides]
        except InputError as error:
            problems.append(str(error))
    if not found:
        raise InputError("\n".join(dict.fromkeys(problems)))
    for problem in problems:
        print(problem, file=sys.stderr)
    # Nearly every row's loss differs, which would bury the answers.
    answers = {name: sides for name, sides in found.items() if kinds[name] != "loss"}
    labels = (f"step {a}" if a.isdecimal() else a, f"step {b}" if b.isdecimal() else b)
    for name, (first, second) in (answers or found).items():
        pairs = differing(first, second)
        if as_json:
            sys.stdout.writelines(json.dumps({"eval": name, "a": left, "b": right}) + "\n" for left, right in pairs)
        else:
            print(*report(name, labels, len(first), pairs, limit), "", sep="\n")
