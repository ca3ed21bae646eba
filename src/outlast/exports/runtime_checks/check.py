"""One export in one runtime: the job's rows are sent to it, and its replies are compared with ours."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from outlast.data.progress import Progress
from outlast.exports.client_rows import ClientRow, longest_answer, needs_greedy_options
from outlast.exports.decoding import Decoding, decoding_of
from outlast.exports.runtime_checks.agreement import Comparer, Difference
from outlast.exports.runtimes import RUNTIMES
from outlast.exports.runtimes.base import BASE_MODEL, FOLDER, Running, RuntimeFailedError
from outlast.inference.generation import context_limit, generate_within
from outlast.job.resolved import ModelJob
from outlast.models.hub.files import ADAPTER_CONFIG
from outlast.text import counted

_LEAST_KEPT = 0.7
"""Rounding without bias keeps all of an update, give or take 0.1 in a tiny model."""


@dataclass
class RuntimeReport:
    export: str
    runtime: str
    rows: int
    same_prompt: int = 0
    """The rows for which the runtime gave the model the tokens of training."""
    same_answer: int = 0
    """The rows that it answered with our text, and ended as we did."""
    near_ties: int = 0
    """The other answers that left ours where two tokens were almost equally likely. They are no fault."""
    first_difference: Difference | None = None
    """The first in a prompt; or else the first fault in an answer; or else the first near tie."""
    kept_update: float | None = None
    """The share of training's change to the weights that an unquantized export has."""
    faults: list[str] = field(default_factory=list)
    """Empty if the export passes."""


class RuntimeCheck:
    """`model` is the export as its evals loaded it, and `tokenizer` the run's own."""

    def __init__(
        self, job: ModelJob, name: str, folder: Path, model: Any, tokenizer: Any, rows: Sequence[ClientRow]
    ) -> None:
        self._job = job
        self._name = name
        self._folder = folder.resolve()
        self._tokenizer = tokenizer
        self._comparer = Comparer(model, tokenizer)
        context = context_limit(model.config)
        longest = longest_answer(job)
        self._rows = []
        rooms = []
        for row in rows:
            room = min(longest, context - len(row.tokens) - 1)
            if room > 0:
                self._rows.append(replace(row, request=replace(row.request, max_tokens=room)))
                rooms.append(room)
        self._ours = generate_within(model, tokenizer, [row.tokens for row in self._rows], rooms)

    def in_runtime(self, runtime: str, lines: Sequence[str], kept_update: float | None) -> RuntimeReport:
        """`lines` are those with which the card starts it."""
        report = RuntimeReport(self._name, runtime, len(self._rows), kept_update=kept_update)
        if kept_update is not None and kept_update < _LEAST_KEPT:
            report.faults.append(f"Its weights have only {kept_update:.0%} of what training changed.")
        try:
            with RUNTIMES[runtime].start(lines, _names(self._folder), self._tokenizer) as running:
                report.faults += _decoding_faults(running.decoding, decoding_of(self._job))
                self._compare(running, report)
        except RuntimeFailedError as error:
            report.faults.append(str(error))
        return report

    def _compare(self, running: Running, report: RuntimeReport) -> None:
        prompts: list[Difference] = []
        answers: list[Difference] = []
        refusals: list[str] = []
        greedy = needs_greedy_options(self._job, report.runtime)
        progress = Progress(f"Asking export {report.export} in {report.runtime}", report.rows)
        for done, (row, output) in enumerate(zip(self._rows, self._ours, strict=True)):
            progress.update(done, f"{done:,} of {report.rows:,} rows")
            try:
                reply = running.ask(replace(row.request, greedy=greedy))
            except RuntimeFailedError as error:
                refusals.append(f"{row.place}: {error}")
                report.same_prompt += error.prompt == row.tokens
                continue
            in_prompt = self._comparer.of_prompt(row, reply.prompt)
            in_answer = self._comparer.of_answer(row, output, reply)
            report.same_prompt += not in_prompt
            report.same_answer += not in_answer
            if in_prompt:  # It explains any difference in the answer.
                prompts.append(in_prompt)
            elif in_answer:
                answers.append(in_answer)
        progress.finish(counted(report.rows, "row"))

        wrong = [each for each in answers if not each.is_near_tie]
        report.near_ties = len(answers) - len(wrong)
        report.first_difference = next(iter(prompts + wrong + answers), None)
        if prompts:
            fault = f"It gave the model other tokens than training in {counted(len(prompts), 'row')}."
            has_tools = any(row.request.tools and row.place == prompts[0].place for row in self._rows)
            report.faults.append(f"{fault} {RUNTIMES[report.runtime].advice_on_tools * has_tools}".strip())
        if wrong:
            report.faults.append(f"It gave {counted(len(wrong), 'answer')} that rounding does not explain.")
        if refusals:
            report.faults.append(f"It failed on {counted(len(refusals), 'row')}. {refusals[0]}")


def _names(folder: Path) -> dict[str, str]:
    names = {FOLDER: str(folder)}
    if (folder / ADAPTER_CONFIG).exists():
        names[BASE_MODEL] = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    return names


def _decoding_faults(theirs: dict[str, float], decoding: Decoding) -> list[str]:
    """Sampled answers may agree with ours by chance, so the runtime's own settings are compared too."""
    if not theirs:
        return []
    ours = asdict(decoding)
    if decoding.is_greedy and (not theirs["temperature"] or theirs["top_k"] == 1):
        ours = {"repetition_penalty": decoding.repetition_penalty}
    elif decoding.is_greedy:
        ours = {"temperature": 0}
    differing = [name for name, value in ours.items() if not math.isclose(theirs[name], value, abs_tol=1e-4)]
    return [f"Its {name} is {theirs[name]:g}, and the job's is {ours[name]:g}." for name in differing]
