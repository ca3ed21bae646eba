"""`outlast import`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import outlast
from outlast.errors import InputError

app = typer.Typer()

_SET = "A value for {{NAME}} or ${NAME}. Repeat it for each."


@app.command("import")
def import_job(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Configs that together make one job.")],
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help=_SET)] = None,
) -> None:
    """Turn other tools' job files into one of ours, on standard output.

    \b
      torchtune    a fine-tuning, DPO or distillation config; evaluation and quantization configs
      llm-foundry  a training YAML; files of icl_tasks and of eval_gauntlet
      CS336        a TrainingConfig as JSON
      OpenAI       a fine-tuning job as JSON: the request, or the job object

    The files are only read: nothing that they name is run. Every setting that is not carried over is listed in a
    comment at the end.

    \b
      outlast import lora.yaml evaluation.yaml quant.yaml \\
          --set model_dir=models/phi3 --set train_path=train.jsonl > job.yaml
      outlast check job.yaml
    """
    values = {}
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        if not equals or not name:
            raise InputError(f"--set {assignment}: write NAME=VALUE, as in --set train_path=train.jsonl.")
        values[name] = value
    imported = outlast.import_job(files, set=values)
    print(imported.text, end="")
    for warning in imported.warnings:
        print(warning, file=sys.stderr)
