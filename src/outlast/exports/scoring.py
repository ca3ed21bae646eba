"""Loading an export from its own files, scoring it, and holding it to its gate."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from outlast.errors import OutlastError
from outlast.evals.results import Scored
from outlast.evals.scoring import Keys, load_folder, precision_for, score_model
from outlast.exports.card import model_card
from outlast.job.eval_settings import MaxDrop
from outlast.job.settings import Job
from outlast.runs import layout
from outlast.training.configs import load_config
from outlast.training.hardware import Device
from outlast.training.tokenizer import load_tokenizer

_PROBE = " Héllo,  wörld 123.\n\t世界 🙂"


def score_export(
    job: Job,
    name: str,
    folder: Path,
    reference: Mapping[str, Mapping[str, Any]],
    facts: Mapping[str, Any],
    step: int,
    device: Device,
    keys: Keys = None,
) -> dict[str, Scored]:
    """Call it in another process than the writer's. `reference` holds the checkpoint's own results, by eval."""
    tokenizer, evals = load_tokenizer(job), job.model_evals
    _check_tokenizer(job, name, folder, tokenizer)
    if not evals:
        load_folder(job, folder, tokenizer, precision_for(job, "auto", device), device)
    scores = _scores(job, evals, folder, tokenizer, device, keys)
    precisions = {precision_for(job, spec.precision, device) for spec in evals.values()}
    card = model_card(job, name, folder, step, facts, scores, reference, sorted(precisions))
    (folder / layout.CARD).write_text(card, encoding="utf-8")
    if gate := job.exports[name].max_drop:
        check_gate(name, gate, scores, reference)
    return scores


def score_folder(job: Job, name: str, folder: Path, device: Device, keys: Keys) -> Scored:
    """One eval on an export that is already published."""
    return _scores(job, [name], folder, load_tokenizer(job), device, keys)[name]


def _scores(
    job: Job, names: Iterable[str], folder: Path, tokenizer: Any, device: Device, keys: Keys
) -> dict[str, Scored]:
    def load(precision: str) -> Any:
        return load_folder(job, folder, tokenizer, precision, device)

    return dict(score_model(job, names, tokenizer, load_config(job, tokenizer), load, device, keys))


def _check_tokenizer(job: Job, name: str, folder: Path, tokenizer: Any) -> None:
    """Evals use the job's cached tokens, which is fair only if the export's own tokenizer gives the same."""
    assert job.model
    stored = AutoTokenizer.from_pretrained(folder, trust_remote_code=job.model.trust_remote_code)
    text = _PROBE + tokenizer.eos_token
    if (stored.chat_template, stored.encode(text)) != (tokenizer.chat_template, tokenizer.encode(text)):
        raise OutlastError(
            f"Export {name}: transformers loads its tokenizer as a {type(stored).__name__}, which does not give the "
            "tokens of training. Use a tokenizer of the model's own family."
        )


def check_gate(
    name: str, gate: MaxDrop, scores: Mapping[str, Scored], reference: Mapping[str, Mapping[str, Any]]
) -> None:
    eval_name, _, metric = gate.metric.partition("/")
    before = reference.get(eval_name, {}).get("metrics", {}).get(metric)
    after = scores[eval_name].metrics.get(metric)
    if before is None or after is None or not math.isfinite(before + after):
        missing = "the export" if before is not None and math.isfinite(before) else "the unquantized model"
        raise OutlastError(f"Export {name} fails its gate: {missing} has no finite {gate.metric} to compare.")
    lost = after - before if scores[eval_name].spread[metric].get("lower_is_better") else before - after
    if lost > gate.relative * abs(before):
        share = f"{lost / abs(before) * 100:.3g}%" if before else f"{lost:.3g}"
        raise OutlastError(
            f"Export {name} fails its gate: {gate.metric} went from {before:.6g} to {after:.6g}, {share} worse, "
            f"and max_drop allows {gate.relative * 100:.3g}%. Use more bits or a smaller group_size, or allow more."
        )
