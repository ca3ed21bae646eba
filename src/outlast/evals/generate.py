"""The `generate` eval: answers to the user's own rows, compared with the rows' answers."""

import json
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from outlast.data.prompts import Prompt, load_prompts, prompt_tokens, training_answers
from outlast.data.shared_form import prompt_form
from outlast.errors import InputError
from outlast.evals.loss import validation_files
from outlast.evals.results import Inputs, Prepared, Scored, digest_of
from outlast.grading import matches
from outlast.grading.rewards import Rewards
from outlast.inference.generation import Output, context_limit, generate_within
from outlast.inference.sampling import Sampling
from outlast.job.directions import Mode
from outlast.job.settings.evals import GenerateEval
from outlast.job.settings.job import place_of
from outlast.job.settings.matches import Function
from outlast.models.chat.response_parser import PROMPT_END, response_parser_of
from outlast.models.chat.template import ChatTemplate

USUAL_NEW_TOKENS = 256
_ROWS_FOR_LABELS = 50_000
# A right answer may be worded at greater length than the row's, and reasoning comes with its tags.
_ROOM_FOR_A_REPLY = 1.25
_COMPARING = (matches.Exact, matches.Json, matches.Own)


def prepare_generate(spec: GenerateEval, inputs: Inputs, key: str, kept: Any) -> Prepared:
    kept = kept or _read(spec, inputs, key)
    rows = [Prompt(tokens, text, answer, place, row) for place, text, tokens, answer, row in kept["rows"]]
    if not rows:
        raise InputError(f"{key} has no rows to answer. Give it data or prompts, or the job data.validation.", key)
    tokenizer = inputs.tokenizer
    match = _match(spec, rows, kept["labels"], key)
    prompts = [row.tokens for row in rows]
    needed = kept.get("longest_reply", 0) if isinstance(match, _COMPARING) else 0
    most = spec.max_new_tokens or max(USUAL_NEW_TOKENS, math.ceil(_ROOM_FOR_A_REPLY * needed))
    limits = [_most_new_tokens(row, most, context_limit(inputs.config), key) for row in rows]
    notes = []
    if min(limits) < most:
        cramped = sum(limit < most for limit in limits)
        notes.append(
            f"{cramped} of {len(rows)} prompts leave less than max_new_tokens of the model's context, "
            f"down to {min(limits)} tokens."
        )

    rewards, count = Rewards(spec.rewards, f"{key}.rewards") if spec.rewards else None, spec.samples
    if rewards:
        rewards.check(iter(rows))
    sampling = Sampling(float(count > 1) if spec.temperature is None else spec.temperature, spec.top_p, spec.top_k)
    passes = [f"pass@{count}"] * (count > 1 and "accuracy" in match.metrics)

    def judged(outputs: Sequence[Output]) -> Scored:
        scored, replies = Scored(notes=list(notes)), response_parser_of(ChatTemplate(tokenizer))
        for number, (asked, output) in enumerate(zip(rows, outputs, strict=True)):
            reasoning, said = replies.split(tokenizer.decode(asked.tokens[-PROMPT_END:]), output.marked)
            row = {"id": str(number), "input": asked.text, "prediction": said, "finished": output.finished}
            scored.rows.append(
                row
                | ({"reasoning": reasoning} if reasoning else {})
                | (rewards(said, reasoning, asked) if rewards else {})
            )
        for name in rewards.names if rewards else ():
            scored.add_mean(name, [row[name] for row in scored.rows], lower_is_better=_mode(name) == "min")
        match.score(scored)
        scored.add_mean("finished", [output.finished for output in outputs])
        return scored

    def score(model: Any, kernels: str) -> Scored:
        # Every checkpoint draws the same numbers, so that two differ by their weights alone.
        seeds = [(inputs.data.seed, 0, row, sample) for sample in range(count) for row in range(len(rows))]
        options = {"batch_size": spec.batch_size, "sampling": sampling, "kernels": kernels}
        outputs = generate_within(model, tokenizer, prompts * count, limits * count, seeds, **options)
        each = [judged(outputs[start : start + len(rows)]) for start in range(0, len(outputs), len(rows))]
        return each[0] if count == 1 else _together(each, passes)

    metrics = [*(rewards.names if rewards else ()), *match.metrics, "finished", *passes]
    modes = {name: _mode(name) for name in (*metrics, "score")}
    files = [] if spec.prompts else spec.data or validation_files(inputs.data)
    content = [prompts, list(match.expected), *kept["labels"]]
    if not spec.max_new_tokens and most > USUAL_NEW_TOKENS:
        content.append(most)
    if rewards:
        content += [(row.answer, row.row) for row in rows]
    if isinstance(match, matches.Exact | matches.Json) or any(not reward.code for reward in spec.rewards):
        content.append(matches.VERSION)
    return Prepared(metrics, digest_of(content), notes, score, files, lambda: kept, modes=modes)


def _most_new_tokens(row: Prompt, most: int, context: int, key: str) -> int:
    """A prompt is never cut, since the model would then be scored on another question."""
    if len(row.tokens) >= context:
        cause = f"the prompt has {len(row.tokens):,} tokens, which leaves none of the model's {context:,} for an answer"
        raise InputError(f"{row.place}: {cause}. Shorten or remove the row, or give {key} other data.", key)
    return min(most, context - len(row.tokens))


def _mode(metric: str) -> Mode:
    is_time_out = metric == "timed_out" or (metric.startswith("reward/") and metric.endswith("/timed_out"))
    return "min" if metric == "no_label" or is_time_out else "max"


def _together(samples: list[Scored], passes: list[str]) -> Scored:
    """Means over the samples. A row's samples are not independent, so the error is by rows where their values are."""
    scored = Scored(notes=list(dict.fromkeys(note for each in samples for note in each.notes)))
    by_row = list(zip(*(each.rows for each in samples), strict=True))
    scored.rows = [row | {"id": f"{row['id']}/{number}"} for own in by_row for number, row in enumerate(own)]
    for name in (name for name in samples[0].metrics if all(name in each.metrics for each in samples)):
        column, spread = "correct" if name == "accuracy" else name, samples[0].spread[name]
        if column in scored.rows[0]:
            means = [fmean(row[column] for row in own) for own in by_row]
            scored.add_mean(name, means, "lower_is_better" in spread)
        else:
            stderr = fmean(each.spread[name]["stderr"] or 0 for each in samples) or None
            scored.add(
                name, fmean(each.metrics[name] for each in samples), spread["rows"], stderr, "lower_is_better" in spread
            )
    for name in passes:
        scored.add_mean(name, [any(row["correct"] for row in own) for own in by_row])
    return scored


def _read(spec: GenerateEval, inputs: Inputs, key: str) -> dict[str, Any]:
    """As JSON: each row's place, text, tokens and answer, and its cells if a function reads them.

    Beside the rows stand the labels, and the tokens of the longest reply.
    """
    if spec.prompts:
        place, asked = place_of(f"{key}.prompts", inputs.places), []
        form = prompt_form(inputs.data, inputs.tokenizer)
        for text in spec.prompts:
            tokens = prompt_tokens(form.applied([{"role": "user", "content": text}]), inputs.tokenizer)
            asked.append(Prompt(tokens, text, None, place, {"prompt": text}))
    else:
        asked = load_prompts(spec.data, inputs.data, inputs.tokenizer, f"{key}.data")
    rows, labels = [], list[str]()
    longest_reply = 0
    for each in _within_limit(asked, spec):
        if each.answer and not each.is_text:
            reply = inputs.tokenizer.encode(each.reasoning + each.answer, add_special_tokens=False, verbose=False)
            longest_reply = max(longest_reply, len(reply))
        cells = (
            json.loads(json.dumps(each.row, default=str)) if isinstance(spec.match, Function) or spec.rewards else {}
        )
        rows.append((each.place, each.text, list(map(int, each.tokens)), each.answer, cells))
    if spec.match == "label":
        own = {each.answer.strip() for each in asked if each.answer}
        taught = {answer.strip() for answer in training_answers(inputs.data, _ROWS_FOR_LABELS)}
        # A mix of tasks has other answers too.
        labels = sorted(own | taught if len(own | taught) <= matches.MOST_LABELS else own)
    return {"rows": rows, "labels": labels, "longest_reply": longest_reply}


def _within_limit(rows: list[Prompt], spec: GenerateEval) -> list[Prompt]:
    """The first rows of the eval's own data. Validation rows are taken evenly, as they may be sorted by label."""
    if spec.data or spec.prompts or not spec.limit or spec.limit >= len(rows):
        return rows[: spec.limit]
    return [rows[number * len(rows) // spec.limit] for number in range(spec.limit)]


def _match(spec: GenerateEval, rows: list[Prompt], labels: Sequence[str], key: str) -> matches.Match:
    has_answers = any(row.answer is not None for row in rows) and not spec.rewards
    way, key = spec.match or ("exact" if has_answers else "none"), f"{key}.match"
    if isinstance(way, Function):
        return matches.Own(way, [(row.place, row.row) for row in rows], key)
    if way == "none":
        return matches.Match()
    for row in rows:
        if row.answer is None:
            raise InputError(f"{row.place}: the row has no answer to compare with. Add one, or set {key}=none.")
    answers = [(row.place, str(row.answer)) for row in rows]
    if way == "label":
        return matches.Labels(answers, key, labels)
    return matches.built_in(way, answers, key)
