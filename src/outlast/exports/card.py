"""An export's model card."""

import html
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path, PurePath

from outlast.exports.card_example import Example, use_section
from outlast.exports.formats import FORMATS
from outlast.job.paths import map_paths
from outlast.job.resolved import ModelJob
from outlast.runs.journal.entries import Score
from outlast.runs.journal.messages import Scoring
from outlast.text import score_text, size_text

Scores = Mapping[str, Score]


def model_card(
    job: ModelJob,
    asked: Scoring,
    folder: Path,
    content: Mapping[str, str],
    scores: Scores,
    precisions: Sequence[str],
    example: Example,
) -> str:
    name, step, reference = asked.export, asked.step, asked.reference
    kind, base = FORMATS[job.exports[name].format], job.model.pretrained
    front = {"library_name": kind.loaders[0], "pipeline_tag": "text-generation"}
    if base and base == _public(base):
        front["base_model"] = base
    about = [
        ("Base model", _public(base) if base else "none: trained from scratch"),
        *([("Revision", job.model.revision)] if job.model.revision else []),
        ("Training", f"{job.train.objective or 'by a Trainer'}, step {step}" if step else "none"),
        *kind.describe(job.model_spec, folder),
        ("Size", weights_text(folder)),
        ("Read back with", " with ".join(f"{each} {version(each)}" for each in kind.libraries)),
    ]
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---", ""]
    lines += [f"# {_text(job.name)}: {name}", "", *_table(("", ""), about), "", "## Scores", ""]
    if scores:
        lines += [f"Scored from these files in a new process, in {' and '.join(precisions)}. ± is one standard error."]
        lines += [kind.scoring_note] if kind.scoring_note else []
        header = ("Metric", "Rows", kind.compared_with, "This export", "Change")
        lines += ["", *_table(header, score_rows(scores, reference))]
        lines += [f"\n{_text(f'{each}: {note}')}" for each, scored in scores.items() for note in scored["notes"]]
    else:
        why = "Scoring was turned off" if job.model_evals else "The job has no evals that score an export"
        lines += [f"{why}. The files were only loaded, in a new process."]
    usage = kind.usage(job.model_spec, folder)
    lines += ["", "## Use", "", *use_section(usage, job, example)]
    lines += ["", "## Inputs", "", *_table(("Input", "Hash"), content.items())] if content else []
    return "\n".join([*lines, "", "## Settings", "", "```json", _settings(job, name), "```", ""])


def score_rows(scores: Scores, reference: Scores) -> list[tuple[str, ...]]:
    """Metric, rows, the reference's score, the export's, and the change."""
    rows: list[tuple[str, ...]] = []
    for name, scored in scores.items():
        known = reference.get(name, {})
        for metric, after in scored["metrics"].items():
            before, spread = known.get("metrics", {}).get(metric), scored["spread"][metric]
            was = "-" if before is None else score_text(before, known.get("spread", {}).get(metric))
            change = f"{(after - before) / abs(before):+.2%}" if before else "-"
            rows.append((f"{name}/{metric}", str(spread["rows"]), was, score_text(after, spread), change))
    return rows


def weights_text(folder: Path) -> str:
    files = [file for file in folder.iterdir() if file.suffix in (".safetensors", ".gguf")]
    return f"{size_text(sum(file.stat().st_size for file in files))} of weights"


def _public(path: str) -> str:
    """A card travels with the model, so it names files without the folders or buckets that held them."""
    return f".../{PurePath(path).name}" if "://" in path or PurePath(path).is_absolute() else path


def _settings(job: ModelJob, name: str) -> str:
    sections = {"seed", "model", "data", *(["train"] if job.trains else [])}
    tree = job.model_dump(mode="json", include=sections, exclude_none=True, exclude={"data": {"split"}})
    tree["evals"] = {
        key: spec.model_dump(mode="json", exclude_defaults=True, exclude={"compute"})
        for key, spec in job.model_evals.items()
    }
    tree["exports"] = {name: job.exports[name].model_dump(mode="json", exclude_none=True, exclude={"timeout"})}
    # No line of indented JSON can close the fence around it.
    return json.dumps(map_paths(tree, lambda _key, _kind, path: _public(path)), indent=2, ensure_ascii=False)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    return [lines[0], "|---" * len(header) + "|", *lines[1:]]


def _text(text: str) -> str:
    return re.sub(r"([\\`*\[\]|])", r"\\\1", html.escape(" ".join(text.split()), quote=False))
