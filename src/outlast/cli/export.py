"""`outlast export`."""

from pathlib import Path
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import ExportName, RunName, Step
from outlast.cli.text import print_table

app = typer.Typer()

_FORMAT = "hf (the default), adapter, gguf, int8, int4, fp8 or w4a8."
_TO = "A new or empty folder. By default ./NAME-STEP-FORMAT."
_QUANTIZATION = "gguf: q8_0 (the default), q4_0, q4_1, bf16 or f16."
_GROUP_SIZE = "int4 and w4a8: the weights that share a scale."
_CALIBRATION = "4 bits: other rows than the training rows, or none."
_PUSH = "Upload it to this repository of the Hugging Face hub."


@app.command()
def export(
    run: RunName,
    step: Step = None,
    format: Annotated[str | None, typer.Option(metavar="F", help=_FORMAT)] = None,
    to: Annotated[Path | None, typer.Option(metavar="FOLDER", help=_TO)] = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="hf: bf16, fp16 or fp32.")] = None,
    quantization: Annotated[str | None, typer.Option(metavar="TYPE", help=_QUANTIZATION)] = None,
    group_size: Annotated[int | None, typer.Option(min=1, help=_GROUP_SIZE)] = None,
    calibration: Annotated[str | None, typer.Option(metavar="FILE", help=_CALIBRATION)] = None,
    no_score: Annotated[bool, typer.Option("--no-score", help="Load the files again, but run no evals.")] = False,
    push: Annotated[str | None, typer.Option(metavar="REPO", help=_PUSH)] = None,
    public: Annotated[bool, typer.Option("--public", help="With --push: not as a private repository.")] = False,
    existing: ExportName = None,
) -> None:
    """Export any kept checkpoint into a folder, with its scores and a model card.

    \b
    The files are loaded in a new process and scored by the job's evals. The folder appears whole or not at all,
    and the run is not changed, so this works while it trains.
      outlast export my-run --to model
      outlast export my-run --step 200 --format gguf --quantization q4_0
      outlast export my-run --export small --push me/my-model    upload one that the run has made
    """
    result = outlast.open(run).export(
        step=step,
        format=format,
        to=to,
        dtype=dtype,
        quantization=quantization,
        group_size=group_size,
        calibration=calibration,
        score=not no_score,
        push=push,
        public=public,
        export=existing,
    )
    _print_result(result)


def _print_result(result: "outlast.ExportResult") -> None:
    """Print the export's scores beside its checkpoint's, then the folder that was written and any upload."""
    from outlast.exports.card import score_rows, weights_text

    if result.results:
        header = ("metric", "rows", f"step {result.step}", result.format, "change")
        print_table([header, *score_rows(result.results, result.checkpoint_results)])
    if result.path:
        print(f"Wrote {result.path}: {weights_text(result.path)}, and a card in README.md.")
    if upload := result.upload:
        print(f"Uploaded to {upload.url}, with its card in {upload.card}.")
        if upload.deleted:
            print(f"Deleted there, as parts of the model that it replaces: {', '.join(upload.deleted)}.")
