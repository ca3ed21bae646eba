"""`outlast export`: any kept checkpoint, in any format, into a folder outside the run.

Run as a module, this is the new process that loads and scores the files.
"""

import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outlast.errors import InputError, OutlastError
from outlast.evals.checking import RowsChangedError, key_of, prepare, prepare_as_keyed
from outlast.evals.kept_inputs import check_models
from outlast.evals.results import Scored
from outlast.evals.run_models import RunModel
from outlast.evals.scoring import load_model, score_model
from outlast.evals.standalone import default_device
from outlast.exports.checking import check_exports
from outlast.exports.scoring import score_export
from outlast.exports.writing import write_export
from outlast.job.eval_settings import Export
from outlast.job.settings import Job
from outlast.training.configs import load_config
from outlast.training.tokenizer import load_tokenizer

Reference = dict[str, dict[str, Any]]


def export_model(
    model: RunModel, export: Export, target: Path, known: Reference, score: bool
) -> tuple[dict[str, Scored], Reference]:
    """The export's scores and the checkpoint's. `known` holds those of the checkpoint's that the run has."""
    name = export.format
    job = model.job.model_copy(update={"exports": {name: export}, "evals": model.job.model_evals if score else {}})
    if name == "adapter" and not (job.model and job.model.lora):
        raise InputError("This run trained no adapters. Use another --format.")
    tokenizer, device = load_tokenizer(job), default_device()
    for warning in check_exports(job, tokenizer):
        print(warning, file=sys.stderr)

    def load(precision: str) -> Any:
        return load_model(job, tokenizer, model.weights, precision, device)

    config = load_config(job, tokenizer)
    keys = {f"eval/{each}": _key(job, each, tokenizer, config, model.keys[f"eval/{each}"]) for each in job.evals}
    known = {
        each: known[each] for each in job.evals if each in known and keys[f"eval/{each}"] == model.keys[f"eval/{each}"]
    }
    unknown = [each for each in job.evals if each not in known]
    try:
        found = score_model(job, unknown, tokenizer, config, load, device, keys)
        reference = known | {each: asdict(replace(scored, rows=[])) for each, scored in found}
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
            (folder := Path(scratch) / "model").mkdir()
            write_export(job, name, model.weights, folder, model.facts)
            check_models(job, model.facts["content"], job.evals)
            request = {"job": job.model_dump(mode="json"), "name": name, "reference": reference, "keys": keys}
            scores = _in_new_process(Path(scratch), request | {"facts": model.facts, "step": model.step})
            # A rename fails rather than replace a folder that has gained files meanwhile.
            folder.rename(target)
    except OSError as error:
        raise OutlastError(f"{target} was not written: {error}. Check the folder and the free space.") from None
    if scores is None:
        raise OutlastError(f"{target} was written whole and is kept, but it could not be scored, so it has no card.")
    return scores, reference


def _key(job: Job, name: str, tokenizer: Any, config: Any, in_the_run: str) -> str:
    """The key of the rows to score: the run's while they can be had, and else those that the files hold now."""
    try:
        prepare_as_keyed(job, name, tokenizer, config, in_the_run)
    except RowsChangedError:
        now = prepare(job, name, tokenizer, config)
        changed = " or ".join(now.files)
        print(f"Eval {name}: {changed} has changed, so the checkpoint is scored again too.", file=sys.stderr)
        return key_of(job, name, now)
    return in_the_run


def _in_new_process(scratch: Path, request: dict[str, Any]) -> dict[str, Scored] | None:
    """None if that process failed; it has then said why."""
    (scratch / "request.json").write_text(json.dumps(request))
    # -P keeps the user's own modules in the working directory from shadowing ours.
    done = subprocess.run([sys.executable, "-P", "-m", __name__, scratch], stdout=sys.__stderr__)
    if done.returncode:
        return None
    return {name: Scored(**scored) for name, scored in json.loads((scratch / "scores.json").read_bytes()).items()}


def _score_request(scratch: Path) -> None:
    request = json.loads((scratch / "request.json").read_bytes())
    job = Job.model_validate(request["job"] | {"best": None})
    # Validation adds the default eval, which --no-score took away.
    job = job.model_copy(update={"evals": {name: job.evals[name] for name in request.pop("job")["evals"]}})
    try:
        scores = score_export(job, folder=scratch / "model", device=default_device(), **request)
    except OutlastError as error:
        sys.exit(str(error))
    summary = {name: asdict(replace(scored, rows=[])) for name, scored in scores.items()}
    (scratch / "scores.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    _score_request(Path(sys.argv[1]))
