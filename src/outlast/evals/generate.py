"""The `generate` eval: greedy answers to the user's own rows, compared with the rows' answers."""

import re
from decimal import Decimal
from typing import Any

from outlast.data.prompts import load_prompts, prompt_tokens
from outlast.data.rules import RULES
from outlast.errors import InputError
from outlast.evals.loss import validation_files
from outlast.evals.results import Inputs, Prepared, Scored, digest_of
from outlast.job.eval_settings import GenerateEval, Pattern
from outlast.job.settings import place_of
from outlast.models.chat_template import ChatTemplate
from outlast.models.generation import context_limit, generate
from outlast.models.replies import PROMPT_END, replies_of

# A minus counts only where it is a sign, not in "10-3" or "COVID-19"; a comma only before exactly three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def prepare_generate(spec: GenerateEval, inputs: Inputs, key: str, kept: Any) -> Prepared:
    tokenizer, config, rows = inputs.tokenizer, inputs.config, kept or _rows(spec, inputs, key)[: spec.limit]
    if not rows:
        raise InputError(f"{key} has no rows to answer. Give it data or prompts, or the job data.validation.", key)
    match = spec.match or ("exact" if any(answer is not None for *_, answer in rows) else "none")
    expected = [] if match == "none" else [_expected(answer, match, place, key) for place, _, _, answer in rows]
    room = context_limit(config) - spec.max_new_tokens
    if room < 1:
        limit = context_limit(config)
        raise InputError(f"the model has {limit} positions. Lower {key}.max_new_tokens.", f"{key}.max_new_tokens")
    trimmed = sum(len(tokens) > room for _, _, tokens, _ in rows)
    notes = [f"{trimmed} of {len(rows)} prompts lose their start to leave room for max_new_tokens."] * bool(trimmed)
    prompts = [tokens[-room:] for _, _, tokens, _ in rows]

    def score(model: Any, kernels: str) -> Scored:
        outputs = generate(model, tokenizer, prompts, {"max_new_tokens": spec.max_new_tokens}, spec.batch_size)
        scored, replies = Scored(notes=list(notes)), replies_of(ChatTemplate(tokenizer))
        for number, ((_, text, tokens, _), output) in enumerate(zip(rows, outputs, strict=True)):
            reasoning, said = "", output.text
            if RULES[inputs.data.rules].by_turn:
                reasoning, said = replies.split(tokenizer.decode(tokens[-PROMPT_END:]), output.marked)
            row = {"id": str(number), "input": text, "prediction": said, "finished": output.finished}
            row |= {"reasoning": reasoning} if reasoning else {}
            if expected:
                found = extract(said, match)
                row |= {"prediction": found, "answer": expected[number], "correct": found == expected[number]}
                row["output"] = said
            scored.rows.append(row)
        if expected:
            scored.add_mean("accuracy", [row["correct"] for row in scored.rows])
        scored.add_mean("finished", [output.finished for output in outputs])
        return scored

    metrics = ["accuracy"] * bool(expected) + ["finished"]
    files = [] if spec.prompts else spec.data or validation_files(inputs.data)
    digest = digest_of([prompts, expected])
    return Prepared(metrics, digest, notes, score, files, lambda: rows, modes={"finished": "max"})


def _rows(spec: GenerateEval, inputs: Inputs, key: str) -> list[tuple[str, str, list[int], str | None]]:
    """The place, text, tokens and answer of each row."""
    if spec.prompts:
        place = place_of(f"{key}.prompts", inputs.places)
        turns = {text: [{"role": "user", "content": text}] for text in spec.prompts}
        return [(place, text, prompt_tokens(turns[text], inputs.tokenizer), None) for text in spec.prompts]
    prompts = load_prompts(spec.data, inputs.data, inputs.tokenizer, f"{key}.data")
    return [(prompt.place, prompt.text, list(map(int, prompt.tokens)), prompt.answer) for prompt in prompts]


def _expected(answer: str | None, match: Pattern | str, place: str, key: str) -> str:
    if answer is None:
        raise InputError(f"{place}: the row has no answer to compare with. Add one, or set {key}.match=none.")
    found = extract(answer, match)
    if found is None and match == "last_number":
        raise InputError(f"{place}: the answer holds no number. Fix the row, or change {key}.match.")
    # An answer column often holds only what the pattern picks out of an output.
    return answer.strip() if found is None else found


def extract(text: str, match: Pattern | str) -> str | None:
    """The part of `text` that is compared."""
    if isinstance(match, Pattern):
        if found := re.search(match.regex, text):
            return next((group for group in found.groups() if group is not None), found[0]).strip()
        return None
    if match == "exact":
        return text.strip()
    if not (numbers := _NUMBER.findall(text)):
        return None
    number = Decimal(re.sub("[,$]", "", numbers[-1]))
    plain = f"{number:f}" if number else "0"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain
