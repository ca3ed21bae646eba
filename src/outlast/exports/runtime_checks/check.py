"""Checking one export in one runtime: the job's rows are sent to the runtime, and its replies compared with ours."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.evals.generate import DEFAULT_MAX_NEW_TOKENS
from outlast.exports.client_rows import ClientRow
from outlast.exports.decoding import Decoding, ServedDecoding
from outlast.exports.runtime_checks.agreement import Difference, ReplyComparer
from outlast.exports.runtimes import RUNTIMES
from outlast.exports.runtimes.base import BASE_MODEL, FOLDER, RunningModel, RuntimeFailedError
from outlast.inference.local import make_sampler
from outlast.inference.sampler import CompletionRequest
from outlast.job.resolved import ModelJob
from outlast.job.settings.evals import GenerateEval
from outlast.models.hub.files import ADAPTER_CONFIG
from outlast.system.progress import Progress
from outlast.text import counted

_MIN_KEPT_UPDATE = 0.7
"""Rounding without bias keeps all of an update, give or take 0.1 in a tiny model."""


@dataclass
class RuntimeReport:
    """The outcome of checking one export in one runtime. `verify --runtime --json` prints these fields."""

    export: str
    runtime: str
    rows: int
    same_prompt: int = 0
    """The number of rows for which the runtime gave the model the same tokens as training did."""
    same_answer: int = 0
    """The number of rows that the runtime answered with our text, and ended as we did."""
    near_ties: int = 0
    """The number of other answers that left ours where two tokens were almost equally likely. These are no fault."""
    first_difference: Difference | None = None
    """The first difference in a prompt; or else the first fault in an answer; or else the first near tie."""
    kept_update: float | None = None
    """The share of training's change to the weights that an unquantized export has kept."""
    faults: list[str] = field(default_factory=list)
    """A sentence for each reason why the export fails. It is empty if the export passes."""


@dataclass
class _Findings:
    """What differed among a runtime's replies, in the order of the rows."""

    prompts: list[Difference] = field(default_factory=list)
    answers: list[Difference] = field(default_factory=list)
    """Only for rows with the right prompt, since a wrong prompt explains any difference in the answer."""
    refusals: list[str] = field(default_factory=list)


class RuntimeCheck:
    """Holds our own greedy answers from one export, and compares any number of runtimes with them."""

    def __init__(
        self,
        job: ModelJob,
        name: str,
        folder: Path,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        rows: Sequence[ClientRow],
    ) -> None:
        """Answer the rows with `model`, which is the export `name` as its evals load it. `tokenizer` is the run's own.

        Rows that leave no room for an answer in the model's context are left out.
        """
        self._name = name
        self._folder = folder.resolve()
        self._tokenizer = tokenizer
        self._decoding = ServedDecoding.of(job)
        self._comparer = ReplyComparer(model, tokenizer)
        sampler = make_sampler(model, tokenizer)
        answer_limit = _answer_limit(job)
        self._rows = []
        requests = []
        for row in rows:
            limit = min(answer_limit, sampler.context_limit - len(row.tokens) - 1)
            if limit > 0:
                self._rows.append(replace(row, request=replace(row.request, max_tokens=limit)))
                requests.append(CompletionRequest(row.tokens, limit))
        self._our_answers = sampler.complete(requests)

    def needs_greedy_options(self, runtime: str) -> bool:
        """Return whether requests to this runtime must ask for greedy decoding, for its answers to be comparable."""
        return self._decoding.needs_greedy_options(RUNTIMES[runtime].samples_by_default)

    def in_runtime(self, runtime: str, start_lines: Sequence[str], kept_update: float | None) -> RuntimeReport:
        """Start a runtime with the card's `start_lines`, send it every row, and report how it compares with us."""
        report = RuntimeReport(self._name, runtime, len(self._rows), kept_update=kept_update)
        if kept_update is not None and kept_update < _MIN_KEPT_UPDATE:
            report.faults.append(f"Its weights have only {kept_update:.0%} of what training changed.")
        try:
            with RUNTIMES[runtime].start(start_lines, _placeholders(self._folder), self._tokenizer) as running:
                report.faults += _decoding_faults(running.default_decoding, self._decoding.settings)
                findings = self._send_rows(running, report)
                self._add_faults(findings, report)
        except RuntimeFailedError as error:
            report.faults.append(str(error))
        return report

    def _send_rows(self, running: RunningModel, report: RuntimeReport) -> _Findings:
        """Send each row to the runtime, count in `report` the prompts and answers that agree, and return the rest."""
        findings = _Findings()
        greedy = self.needs_greedy_options(report.runtime)
        progress = Progress(f"Asking export {report.export} in {report.runtime}", report.rows)
        for done, (row, our_answer) in enumerate(zip(self._rows, self._our_answers, strict=True)):
            progress.update(done, f"{done:,} of {report.rows:,} rows")
            try:
                reply = running.ask(replace(row.request, greedy=greedy))
            except RuntimeFailedError as error:
                findings.refusals.append(f"{row.place}: {error}")
                if error.prompt_tokens == row.tokens:
                    report.same_prompt += 1
                continue
            prompt_difference = self._comparer.prompt_difference(row, reply.prompt_tokens)
            answer_difference = self._comparer.answer_difference(row, our_answer, reply)
            if prompt_difference:
                findings.prompts.append(prompt_difference)
            else:
                report.same_prompt += 1
            if not answer_difference:
                report.same_answer += 1
            elif not prompt_difference:
                findings.answers.append(answer_difference)
        progress.finish(counted(report.rows, "row"))
        return findings

    def _add_faults(self, findings: _Findings, report: RuntimeReport) -> None:
        """Sum up the findings in `report`: its faults, its count of near ties, and the difference to show."""
        wrong_answers = [difference for difference in findings.answers if not difference.is_near_tie]
        report.near_ties = len(findings.answers) - len(wrong_answers)
        report.first_difference = next(iter(findings.prompts + wrong_answers + findings.answers), None)
        if findings.prompts:
            fault = f"It gave the model other tokens than training in {counted(len(findings.prompts), 'row')}."
            first_row_has_tools = any(row.request.tools for row in self._rows if row.place == findings.prompts[0].place)
            advice = RUNTIMES[report.runtime].advice_on_tools
            if first_row_has_tools and advice:
                fault += f" {advice}"
            report.faults.append(fault)
        if wrong_answers:
            report.faults.append(f"It gave {counted(len(wrong_answers), 'answer')} that rounding does not explain.")
        if findings.refusals:
            report.faults.append(f"It failed on {counted(len(findings.refusals), 'row')}. {findings.refusals[0]}")


def _answer_limit(job: ModelJob) -> int:
    """Return the largest `max_new_tokens` among a job's `generate` evals, or the usual limit if none sets it."""
    limits = [spec.max_new_tokens or 0 for spec in job.evals.values() if isinstance(spec, GenerateEval)]
    return max(limits, default=0) or DEFAULT_MAX_NEW_TOKENS


def _placeholders(folder: Path) -> dict[str, str]:
    """Return the values of the placeholders in a card's lines: the export's folder, and an adapter's base model."""
    placeholders = {FOLDER: str(folder)}
    if (folder / ADAPTER_CONFIG).exists():
        placeholders[BASE_MODEL] = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    return placeholders


def _decoding_faults(runtime_decoding: dict[str, float], job_decoding: Decoding) -> list[str]:
    """Return a sentence for each default setting of a runtime that would choose tokens differently from the job's.

    The settings are compared as well as the answers, because sampled answers may agree with ours by chance.
    """
    if not runtime_decoding:
        return []
    runtime_is_greedy = not runtime_decoding["temperature"] or runtime_decoding["top_k"] == 1
    if not job_decoding.is_greedy:
        expected = asdict(job_decoding)
    elif runtime_is_greedy:
        expected = {"repetition_penalty": job_decoding.repetition_penalty}  # no other setting affects greedy decoding
    else:
        expected = {"temperature": 0}
    return [
        f"Its {name} is {runtime_decoding[name]:g}, and the job's is {value:g}."
        for name, value in expected.items()
        if not math.isclose(runtime_decoding[name], value, abs_tol=1e-4)
    ]
