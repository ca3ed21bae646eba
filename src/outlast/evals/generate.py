"""The `generate` eval: answers to the user's own rows, compared with the rows' answers."""

import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from outlast.data.prompts import Prompt, load_prompts, prompt_tokens, training_answers
from outlast.errors import InputError
from outlast.evals import matches
from outlast.evals.loss import validation_files
from outlast.evals.results import Inputs, Prepared, Scored, digest_of
from outlast.evals.rewards import Rewards
from outlast.job.directions import Mode
from outlast.job.eval_settings import GenerateEval
from outlast.job.match_settings import Function
from outlast.job.settings import place_of
from outlast.models.chat_template import ChatTemplate
from outlast.models.generation import Output, context_limit, generate
from outlast.models.replies import PROMPT_END, replies_of
from outlast.models.sampling import Sampling

_ROWS_FOR_LABELS = 50_000


def prepare_generate(spec: GenerateEval, inputs: Inputs, key: str, kept: Any) -> Prepared:
    kept = kept or _read(spec, inputs, key)
    rows = [Prompt(tokens, text, answer, place, *row) for place, text, tokens, answer, *row in kept["rows"]]
    if not rows:
        raise InputError(f"{key} has no rows to answer. Give it data or prompts, or the job data.validation.", key)
    tokenizer, match, limit = inputs.tokenizer, _match(spec, rows, kept["labels"], key), context_limit(inputs.config)
    if (room := limit - spec.max_new_tokens) < 1:
        raise InputError(f"the model has {limit} positions. Lower {key}.max_new_tokens.", f"{key}.max_new_tokens")
    trimmed = sum(len(row.tokens) > room for row in rows)
    notes = [f"{trimmed} of {len(rows)} prompts lose their start to leave room for max_new_tokens."] * bool(trimmed)
    prompts = [row.tokens[-room:] for row in rows]

    rewards, count = Rewards(spec.rewards, f"{key}.rewards") if spec.rewards else None, spec.samples
    if rewards:
        rewards.check(iter(rows))
    sampling = Sampling(float(count > 1) if spec.temperature is None else spec.temperature, spec.top_p, spec.top_k)
    passes = [f"pass@{count}"] * (count > 1 and "accuracy" in match.metrics)

    def judged(outputs: Sequence[Output]) -> Scored:
        scored, replies = Scored(notes=list(notes)), replies_of(ChatTemplate(tokenizer))
        for number, (asked, output) in enumerate(zip(rows, outputs, strict=True)):
            reasoning, said = replies.split(tokenizer.decode(asked.tokens[-PROMPT_END:]), output.marked)
            row = {"id": str(number), "input": asked.text, "prediction": said, "finished": output.finished}
            scored.rows.append(
                row | ({"reasoning": reasoning} if reasoning else {}) | (rewards(said, asked) if rewards else {})
            )
        for name in rewards.names if rewards else ():
            scored.add_mean(name, [row[name] for row in scored.rows])
        match.score(scored)
        scored.add_mean("finished", [output.finished for output in outputs])
        return scored

    def score(model: Any, kernels: str) -> Scored:
        # Every checkpoint draws the same numbers, so that two differ by their weights alone.
        seeds = [(inputs.data.seed, 0, row, sample) for sample in range(count) for row in range(len(rows))]
        settings = {"max_new_tokens": spec.max_new_tokens}
        outputs = generate(
            model,
            tokenizer,
            prompts * count,
            settings,
            spec.batch_size,
            sampling=sampling,
            seeds=seeds,
            kernels=kernels,
        )
        each = [judged(outputs[start : start + len(rows)]) for start in range(0, len(outputs), len(rows))]
        return each[0] if count == 1 else _together(each, passes)

    metrics = [*(rewards.names if rewards else ()), *match.metrics, "finished", *passes]
    modes: dict[str, Mode] = {name: "min" if name == "no_label" else "max" for name in (*metrics, "score")}
    files = [] if spec.prompts else spec.data or validation_files(inputs.data)
    digest = digest_of(
        [prompts, list(match.expected), *kept["labels"], *([(it.answer, it.row) for it in rows] if rewards else ())]
    )
    return Prepared(metrics, digest, notes, score, files, lambda: kept, modes=modes)


def _together(samples: list[Scored], passes: list[str]) -> Scored:
    """Means over the samples. A row's samples are not independent, so the error is by rows where their values are."""
    scored, by_row = Scored(notes=samples[0].notes), list(zip(*(each.rows for each in samples), strict=True))
    scored.rows = [row | {"id": f"{row['id']}/{number}"} for own in by_row for number, row in enumerate(own)]
    for name in (name for name in samples[0].metrics if all(name in each.metrics for each in samples)):
        column, spread = "correct" if name == "accuracy" else name, samples[0].spread[name]
        if column in scored.rows[0]:
            scored.add_mean(name, [fmean(row[column] for row in own) for own in by_row])
        else:
            stderr = fmean(each.spread[name]["stderr"] or 0 for each in samples) or None
            scored.add(
                name, fmean(each.metrics[name] for each in samples), spread["rows"], stderr, "lower_is_better" in spread
            )
    for name in passes:
        scored.add_mean(name, [any(row["correct"] for row in own) for own in by_row])
    return scored


def _read(spec: GenerateEval, inputs: Inputs, key: str) -> dict[str, Any]:
    """As JSON: each row's place, text, tokens and answer, and its cells if a function reads them; and the labels."""
    if spec.prompts:
        place, asked = place_of(f"{key}.prompts", inputs.places), []
        for text in spec.prompts:
            tokens = prompt_tokens([{"role": "user", "content": text}], inputs.tokenizer)
            asked.append(Prompt(tokens, text, None, place, {"prompt": text}))
    else:
        asked = load_prompts(spec.data, inputs.data, inputs.tokenizer, f"{key}.data")
    rows, labels = [], list[str]()
    for each in asked[: spec.limit]:
        cells = (
            json.loads(json.dumps(each.row, default=str)) if isinstance(spec.match, Function) or spec.rewards else {}
        )
        rows.append((each.place, each.text, list(map(int, each.tokens)), each.answer, cells))
    if spec.match == "label":
        own = {each.answer.strip() for each in asked if each.answer}
        taught = {answer.strip() for answer in training_answers(inputs.data, _ROWS_FOR_LABELS)}
        # A mix of tasks has other answers too.
        labels = sorted(own | taught if len(own | taught) <= matches.MOST_LABELS else own)
    return {"rows": rows, "labels": labels}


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
        return matches.Labels(answers, labels, key)
    return matches.Json(answers, key) if way == "json" else matches.Text(way, answers, key)
