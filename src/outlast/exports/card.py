"""An export's model card: what the export is, how it scores, how to use it, and what it was made from."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path, PurePath

from outlast.exports.card_example import CardExample, use_section
from outlast.exports.formats import FORMATS
from outlast.exports.formats.base import Format
from outlast.exports.markdown import escape, table
from outlast.job.paths import map_paths
from outlast.job.resolved import ModelJob
from outlast.runs.journal.entries import Score
from outlast.runs.journal.messages import Scoring
from outlast.runs.views.label_scores import overall_metrics
from outlast.text import score_text, size_text

Scores = Mapping[str, Score]
"""Each eval's result, by the eval's name."""
# An eval's note may quote answers from the user's rows, as `repr` writes them.
_QUOTATION = re.compile(r"""(?<!\w)(['"])(?:\\.|[^\\])*?\1""")


def model_card(
    job: ModelJob,
    scoring: Scoring,
    folder: Path,
    input_hashes: Mapping[str, str],
    scores: Scores,
    precisions: Sequence[str],
    example: CardExample,
    findings: Sequence[str],
) -> str:
    """Return the Markdown of the card for the export in `folder`.

    `scoring` names the export and its step, and has the checkpoint's scores. `scores` are the export's own, which were
    computed in `precisions`. `findings` are the lines of `findings_section`.
    """
    name = scoring.export
    export_format = FORMATS[job.exports[name].format]
    lines = [*_front_matter(job, export_format), ""]
    lines += [f"# {escape(job.name)}: {name}", ""]
    lines += table(("", ""), _summary_rows(job, scoring.step, export_format, folder))
    lines += findings
    lines += ["", "## Scores", "", *_scores_section(job, export_format, scores, scoring.reference, precisions)]
    lines += ["", "## Use", "", *use_section(export_format.usage(job.model_spec, folder), job, example)]
    if input_hashes:
        lines += ["", "## Inputs", "", *table(("Input", "Hash"), input_hashes.items())]
    # No line of indented JSON can close the fence around it.
    lines += ["", "## Settings", "", "```json", _settings_json(job, name), "```", ""]
    return "\n".join(lines)


def score_rows(scores: Scores, reference: Scores) -> list[tuple[str, ...]]:
    """Return a table row for each metric: its name, its number of rows, the two scores, and the relative change.

    The metrics of single labels are left out.
    """
    rows: list[tuple[str, ...]] = []
    for eval_name, result in scores.items():
        reference_result = reference.get(eval_name, {})
        for metric in overall_metrics(result["metrics"]):
            after = result["metrics"][metric]
            before = reference_result.get("metrics", {}).get(metric)
            before_text = "-"
            if before is not None:
                before_text = score_text(before, reference_result.get("spread", {}).get(metric))
            change = f"{(after - before) / abs(before):+.2%}" if before else "-"
            details = result["spread"][metric]
            rows.append(
                (f"{eval_name}/{metric}", str(details["rows"]), before_text, score_text(after, details), change)
            )
    return rows


def weights_text(folder: Path) -> str:
    """Return the total size of an export's weight files in words, such as "1.2 GB of weights"."""
    files = [file for file in folder.iterdir() if file.suffix in (".safetensors", ".gguf")]
    return f"{size_text(sum(file.stat().st_size for file in files))} of weights"


def _front_matter(job: ModelJob, export_format: Format) -> list[str]:
    """Return the YAML header that the hub reads. It names the base model only if that is no absolute path or URL."""
    fields = {"library_name": export_format.library, "pipeline_tag": "text-generation"}
    base_model = job.model.pretrained
    if base_model and base_model == _public_path(base_model):
        fields["base_model"] = base_model
    return ["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items()), "---"]


def _summary_rows(job: ModelJob, step: int, export_format: Format, folder: Path) -> list[tuple[str, str]]:
    """Return the label and value of each row of the card's first table."""
    base_model = job.model.pretrained
    rows = [("Base model", _public_path(base_model) if base_model else "none: trained from scratch")]
    if job.model.revision:
        rows.append(("Revision", job.model.revision))
    objective = job.train.objective or "by a Trainer"
    rows.append(("Training", f"{objective}, step {step}" if step else "none"))
    rows += export_format.describe(job.model_spec, folder)
    rows.append(("Size", weights_text(folder)))
    libraries = [f"{library} {version(library)}" for library in export_format.read_back_with]
    rows.append(("Read back with", " with ".join(libraries)))
    return rows


def _scores_section(
    job: ModelJob, export_format: Format, scores: Scores, reference: Scores, precisions: Sequence[str]
) -> list[str]:
    """Return the lines that set the export's scores beside its checkpoint's, or that say why it has none."""
    if not scores:
        reason = "Scoring was turned off" if job.model_evals else "The job has no evals that score an export"
        return [f"{reason}. The files were only loaded, in a new process."]
    lines = [f"Scored from these files in a new process, in {' and '.join(precisions)}. Intervals are 95%."]
    evals = [(name, job.evals[name]) for name in scores]
    if held := [name for name, spec in evals if spec.type == "generate" and spec.schema]:
        lines.append(
            escape(f"The answers of {' and '.join(held)} were held to a JSON schema. Free answers may score less.")
        )
    if export_format.scoring_note:
        lines.append(export_format.scoring_note)
    header = ("Metric", "Rows", export_format.reference_heading, "This export", "Change")
    lines += ["", *table(header, score_rows(scores, reference))]
    for eval_name, result in scores.items():
        for note in result["notes"]:
            lines += ["", escape(f"{eval_name}: {_QUOTATION.sub('...', note)}")]
    return lines


def _settings_json(job: ModelJob, export_name: str) -> str:
    """Return the job's settings that bear on this export as JSON, without the folders in their paths."""
    sections = {"seed", "model", "data"}
    if job.trains:
        sections.add("train")
    settings = job.model_dump(mode="json", include=sections, exclude_none=True, exclude={"data": {"split"}})
    settings["evals"] = {
        name: spec.model_dump(mode="json", exclude_defaults=True, exclude={"compute"})
        for name, spec in job.model_evals.items()
    }
    export = job.exports[export_name]
    settings["exports"] = {export_name: export.model_dump(mode="json", exclude_none=True, exclude={"timeout"})}
    public_settings = map_paths(settings, lambda _key, _kind, path: _public_path(path))
    return json.dumps(public_settings, indent=2, ensure_ascii=False)


def _public_path(path: str) -> str:
    """Shorten an absolute path or a URL to its file name, because a card travels with the model to other people."""
    if "://" in path or PurePath(path).is_absolute():
        return f".../{PurePath(path).name}"
    return path
