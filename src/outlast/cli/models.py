"""`outlast eval`, `export`, `chat` and `diff`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from outlast.cli.arguments import AsJson, JobFile, Overrides, RunName
from outlast.cli.text import print_table
from outlast.errors import InputError
from outlast.runs import to_json
from outlast.text import score_text

app = typer.Typer()

_STEP = "A kept checkpoint; 0 is the starting model. By default the best, or the last."
Step = Annotated[int | None, typer.Option(min=0, metavar="N", help=_STEP)]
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
    from outlast.job.paths import absolute
    from outlast.job.reading import read_job
    from outlast.job.yaml_files import parse_yaml, read_text

    model = model and absolute(model, "model", Path.cwd())
    tree = parse_yaml(read_text(job_file), str(job_file))[0]
    lacks_model = isinstance(tree, dict) and not tree.get("model")
    named = [f"model.pretrained={json.dumps(model)}"] if model and lacks_model else []
    job = read_job(job_file, named + (overrides or []))

    from outlast.cli import eval_scores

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
def export(
    run: RunName,
    step: Step = None,
    format: Annotated[str, typer.Option(metavar="F", help="hf, adapter, int8, int4, fp8 or w4a8.")] = "hf",
    to: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A new or empty folder. By default ./NAME-STEP-FORMAT.")
    ] = None,
    group_size: Annotated[
        int | None, typer.Option(min=1, help="int4 and w4a8: the weights that share a scale.")
    ] = None,
    no_score: Annotated[bool, typer.Option("--no-score", help="Load the files again, but run no evals.")] = False,
) -> None:
    """Export any kept checkpoint into a folder, with its scores and a model card.

    \b
    The files are loaded in a new process and scored by the job's evals. The folder appears whole or not at all,
    and the run is not changed, so this works while it trains.
      outlast export my-run --to model
      outlast export my-run --step 200 --format int4
    """
    from typing import get_args

    from outlast.job.eval_settings import GROUPED_FORMATS, Export
    from outlast.runs.reader import journal_of, open_run

    if format not in (formats := get_args(Export.model_fields["format"].annotation)):
        raise InputError(f"--format {format}: no such format. Use one of {', '.join(formats)}.")
    if group_size and format not in GROUPED_FORMATS:
        raise InputError(f"--group-size: {format} has no groups. Leave it out, or use int4 or w4a8.")
    opened = open_run(run)
    _refuse_occupied(to)

    from outlast.cli.export_folder import export_model
    from outlast.cli.run_models import model_at
    from outlast.exports.card import score_rows, weights_text

    model = model_at(opened, step)
    target = to or Path(f"{model.job.name}-{model.step}-{format}")
    _refuse_occupied(target)
    known = journal_of(opened).state.scores(model.step)
    settings = Export.model_validate({"format": format, "group_size": group_size})
    print(f"Exporting step {model.step} as {format}.", file=sys.stderr)
    scores, reference = export_model(model, settings, target.resolve(), known, not no_score)
    if scores:
        print_table([("metric", "rows", f"step {model.step}", format, "change"), *score_rows(scores, reference)])
    print(f"Wrote {target}: {weights_text(target)}, and a card in README.md.")


@app.command()
def chat(
    run: RunName,
    step: Step = None,
    export: Annotated[str | None, typer.Option(metavar="NAME", help="One of the run's exports.")] = None,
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
    from outlast.runs.reader import open_run

    if export and step is not None:
        raise InputError("Give --step or --export, not both: an export is of one step.")
    opened = open_run(run)

    from outlast.cli.chat_session import Chat

    session = Chat(opened, step, export)
    at_terminal = prompt is None and sys.stdin.isatty()
    if at_terminal:
        import readline  # noqa: F401 (gives input() its line editing)

        print(f"This is {session.label}. Ctrl-D ends the conversation.")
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
    from outlast.cli.diff_report import differing, report
    from outlast.runs.reader import open_run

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


def _refuse_occupied(folder: Path | None) -> None:
    if folder and folder.parts[:1] and folder.parts[0].endswith(":"):
        raise InputError("--to takes a local folder, not a URL. Export there, then copy it.")
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use, and nothing is overwritten. Name a new or empty folder with --to.")
