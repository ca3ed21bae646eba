"""`outlast import`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from outlast.errors import InputError

app = typer.Typer()


@app.command("import")
def import_files(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Configs that together make one job.")],
    values: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A value for {{NAME}} or ${NAME}. Repeat it for each."),
    ] = None,
) -> None:
    """Turn other tools' job files into one of ours, on standard output.

    \b
      torchtune    a fine-tuning, DPO or distillation config; evaluation and quantization configs
      llm-foundry  a training YAML; files of icl_tasks and of eval_gauntlet
      CS336        a TrainingConfig as JSON

    The files are only read: nothing that they name is run. Every setting that is not carried over is listed in a
    comment at the end.

    \b
      outlast import lora.yaml evaluation.yaml quant.yaml \\
          --set model_dir=models/phi3 --set train_path=train.jsonl > job.yaml
      outlast check job.yaml
    """
    from outlast.job.importers.convert import convert

    given = {}
    for value in values or []:
        name, equals, given[name] = value.partition("=")
        if not equals or not name:
            raise InputError(f"--set {value}: write NAME=VALUE, as in --set train_path=train.jsonl.")
    text, warnings = convert(files, given)
    print(text, end="")
    for warning in warnings:
        print(warning, file=sys.stderr)
