"""The `generate` eval with `match: label`, which adds a label for every row, its confidence, and the baselines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple, TypedDict

from transformers import PreTrainedModel

from outlast.data.formats.row_errors import DroppedByTemplate
from outlast.data.prompting.prompts import held_out_prompts
from outlast.data.readers.rows import BadRow
from outlast.data.sampling.training_data import load_data
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.evals.base import EvalInputs
from outlast.evals.generate import PreparedGenerate, Snapshot
from outlast.evals.labels import baselines, report
from outlast.evals.labels.baselines import LabelledText, TrainingSample
from outlast.evals.labels.classifier import Choice, Classifier, StoredClassifier
from outlast.evals.labels.confidence import Calibration, held_out_confidences
from outlast.evals.labels.shown_labels import EXAMPLE_CHARS, choices_when_shown_labels
from outlast.evals.labels.trie import LabelTokens, tokenize_labels
from outlast.grading.matches.labels import LabelMatch
from outlast.grading.results import EvalResult
from outlast.inference.local import make_sampler
from outlast.inference.responses import Response, TextSampler
from outlast.inference.sampler import CompletionRequest, context_limit
from outlast.job.settings.evals import GenerateEval
from outlast.models.chat.template import ChatTemplate

_MAX_CALIBRATION_ROWS = 500
"""How many validation rows an eval of other rows answers, to calibrate on."""
_MAX_SHARE_OF_OTHER_ANSWERS = 0.2


class _JobRows(TypedDict):
    """What the eval takes from the job's training and validation rows, as JSON."""

    training: TrainingSample
    validation: list[tuple[list[int], str]]
    """The prompt tokens and the answer of each row to calibrate on."""


class _Answered(NamedTuple):
    """A model's greedy response to one prompt, and the label that comes of it."""

    response: Response
    choice: Choice


_AnsweredByPrompt = dict[tuple[int, ...], _Answered]


def prepare_generate(spec: GenerateEval, inputs: EvalInputs, key: str, snapshot: Snapshot | None) -> PreparedGenerate:
    """Prepare a `generate` eval, as a classifier's if its match is `label`."""
    return (PreparedLabels if spec.match == "label" else PreparedGenerate)(spec, inputs, key, snapshot)


class PreparedLabels(PreparedGenerate):
    """A `generate` eval of labels. Sampled answers are judged as they are, and get only the baselines."""

    _match: LabelMatch

    def __init__(self, spec: GenerateEval, inputs: EvalInputs, key: str, snapshot: Snapshot | None) -> None:
        super().__init__(spec, inputs, key, snapshot)
        self._renderer = ConversationRenderer(ChatTemplate(inputs.tokenizer))
        if not snapshot:
            self._snapshot["job_rows"] = self._read_job_rows(key)
        job_rows: _JobRows = self._snapshot.get("job_rows", _no_job_rows())
        self._training_total = job_rows["training"]["total"]
        # Set-up looks for labels only in the first rows of a file, and a rare label may come later.
        self._spellings = sorted({*self._snapshot["labels"], *job_rows["training"]["answers"]} - {""})
        self._match.add_labels(self._spellings)
        sample = [LabelledText(*row) for row in job_rows["training"]["rows"]]
        self._is_whole_task = self._are_all_answers_labels(sample)
        self._task_labels = set(self._match.labels if self._is_whole_task else self._match.expected)
        named = [row._replace(answer=self._match.extract(row.answer) or "") for row in sample]
        self._training_rows = [row for row in named if row.answer in self._task_labels]
        self._calibration_rows = self._rows_to_calibrate_on(job_rows["validation"])

        # Windows of running text have no conversation, and so no reply that a label could be put into.
        self._conversations = [prompt.conversation for prompt in self._prompts if prompt.conversation]
        self._has_conversations = len(self._conversations) == len(self._prompts)
        self.gives_confidence = self._has_conversations and not self._sampling().temperature
        """Whether every row gets a label and a confidence."""
        if self.gives_confidence:
            self.metrics.append("calibration_error")
            self.modes = {**self.modes, "calibration_error": "min"}

    def score(self, model: PreTrainedModel, backend: str) -> EvalResult:
        result = self._classify(model, backend) if self.gives_confidence else super().score(model, backend)
        result.details["confusions"] = report.confusions(result.rows)
        if unscored := sorted(self._task_labels.difference(self._match.expected)):
            result.details["unscored_labels"] = unscored
        if self._training_rows and self._has_conversations:
            commonest = baselines.commonest_label(self._training_rows)
            _add_baseline(result, "commonest", [commonest] * len(self._prompts))
            rows = baselines.rows_for_tfidf(self._training_rows)
            texts = [baselines.text_of(conversation) for conversation in self._conversations]
            _add_baseline(result, "tfidf", baselines.tfidf_predictions(rows, texts))
            if self._is_whole_task and len(rows) < self._training_total:
                result.notes.append(f"TF-IDF was fitted on {len(rows):,} of {self._training_total:,} training rows.")
        return result

    def score_start(self, model: PreTrainedModel, backend: str) -> EvalResult:
        """Score the starting model as it is, and also when it is shown the labels, which it could not know."""
        result = self.score(model, backend)
        if not self._has_conversations:
            return result
        tokens = self._label_tokens()
        tokens["spellings"] = [spelling for spelling in tokens["spellings"] if spelling[0] in self._task_labels]
        try:
            labels = choices_when_shown_labels(
                model, backend, self._renderer, tokens, self._conversations, self._match.expected, self._training_rows
            )
            problem = "their list is too long"
        except (BadRow, DroppedByTemplate) as error:
            labels = None
            problem = str(error)
        if labels:
            _add_baseline(result, "shown_labels", labels)
        else:
            result.notes.append(f"The starting model could not be shown the labels: {problem}.")
        return result

    def calibrate(self, model: PreTrainedModel, backend: str) -> StoredClassifier:
        """Return what `score` would store about the model for `predict`, by answering the validation rows alone."""
        tokens = self._label_tokens()
        answered = self._answer(model, backend, tokens, list(self._calibration_rows))
        return self._stored(tokens, self._fit(answered)[0])

    def _classify(self, model: PreTrainedModel, backend: str) -> EvalResult:
        """Score the model's label for each row, with a confidence that was never fitted on that row."""
        tokens = self._label_tokens()
        prompts = [tuple(prompt.tokens) for prompt in self._prompts]
        answered = self._answer(model, backend, tokens, [*prompts, *self._calibration_rows])
        calibration, held_out = self._fit(answered)
        choices = [answered[prompt].choice for prompt in prompts]
        result = self._judge([answered[prompt].response for prompt in prompts], [choice.label for choice in choices])
        for row, prompt, choice in zip(result.rows, prompts, choices, strict=True):
            row["confidence"] = held_out[prompt] if prompt in held_out else calibration.confidence(choice.evidence)
        result.add("calibration_error", report.calibration_error(result.rows), lower_is_better=True)
        validation = [] if self._is_on_validation_rows else list(held_out.values())
        # A reader takes a threshold from the curve, and nothing may be chosen by the test rows.
        if validation or not self._spec.on_test_rows:
            result.details["coverage"] = report.coverage_curve(result.rows, validation)
        result.details["classifier"] = self._stored(tokens, calibration)
        return result

    def _answer(
        self, model: PreTrainedModel, backend: str, tokens: LabelTokens, prompts: list[tuple[int, ...]]
    ) -> _AnsweredByPrompt:
        """Answer each distinct prompt greedily, and choose its label."""
        tokenizer = self._inputs.tokenizer
        limit = context_limit(model.config)
        requests = [
            CompletionRequest(list(prompt), min(self._max_new_tokens, limit - len(prompt)), with_log_probs=True)
            for prompt in dict.fromkeys(prompts)
        ]
        sampler = make_sampler(model, tokenizer, backend=backend, batch_size=self._spec.batch_size)
        responses = TextSampler(sampler, tokenizer).respond(requests)
        classifier = Classifier(model, tokenizer, backend, tokens)
        choices = classifier.choose([request.prompt for request in requests], responses)
        return dict(zip(dict.fromkeys(prompts), map(_Answered, responses, choices), strict=True))

    def _fit(self, answered: _AnsweredByPrompt) -> tuple[Calibration, dict[tuple[int, ...], float]]:
        """Return the calibration on all validation rows, and each such row's confidence under one without that row."""
        evidence = [answered[prompt].choice.evidence for prompt in self._calibration_rows]
        correct = [answered[prompt].choice.label == label for prompt, label in self._calibration_rows.items()]
        held_out = dict(zip(self._calibration_rows, held_out_confidences(evidence, correct), strict=True))
        return Calibration.fit(evidence, correct), held_out

    def _stored(self, tokens: LabelTokens, calibration: Calibration) -> StoredClassifier:
        return {
            "tokens": tokens,
            "calibration": asdict(calibration),
            "max_new_tokens": self._max_new_tokens,
            "is_whole_task": self._is_whole_task,
        }

    def _label_tokens(self) -> LabelTokens:
        names = {spelling: name for spelling in self._spellings if (name := self._match.extract(spelling))}
        return tokenize_labels(names, self._conversations[0], self._renderer)

    def _read_job_rows(self, key: str) -> _JobRows:
        spec = self._inputs.data
        job_rows = _no_job_rows()
        if not spec.train:
            return job_rows
        data = load_data(spec, self._inputs.tokenizer)
        job_rows["training"] = baselines.training_sample(data, self._renderer, EXAMPLE_CHARS)
        if data.validation and not self._is_on_validation_rows:
            limit = context_limit(self._inputs.config)
            prompts = held_out_prompts(spec, self._renderer, key)
            rows = [
                (prompt.tokens, prompt.answer) for prompt in prompts if prompt.answer and len(prompt.tokens) < limit
            ]
            count = min(len(rows), _MAX_CALIBRATION_ROWS)
            job_rows["validation"] = [rows[index * len(rows) // count] for index in range(count)]
        return job_rows

    @property
    def _is_on_validation_rows(self) -> bool:
        return not self._spec.has_own_rows and not self._spec.on_test_rows

    def _rows_to_calibrate_on(self, validation: list[tuple[list[int], str]]) -> dict[tuple[int, ...], str | None]:
        """Return the right label of each validation row that belongs to the task, by the row's prompt."""
        if self._is_on_validation_rows:
            return {
                tuple(prompt.tokens): label for prompt, label in zip(self._prompts, self._match.expected, strict=True)
            }
        labels = {tuple(tokens): self._match.extract(answer) for tokens, answer in validation}
        return {prompt: label for prompt, label in labels.items() if self._is_whole_task or label in self._task_labels}

    def _are_all_answers_labels(self, training_rows: list[LabelledText]) -> bool:
        """Return whether the job trains a classifier and nothing else. Other tasks show in answers that occur once."""
        labels = [self._match.extract(row.answer) for row in training_rows]
        if None in labels:
            return False
        if not self._spec.has_own_rows:
            return True
        counts = Counter([*labels, *set(self._match.expected)])
        others = sum(counts[label] == 1 for label in labels)
        return others <= _MAX_SHARE_OF_OTHER_ANSWERS * len(labels)


def _no_job_rows() -> _JobRows:
    return {"training": {"rows": [], "total": 0, "answers": []}, "validation": []}


def _add_baseline(result: EvalResult, name: str, labels: Sequence[str]) -> None:
    """Store a baseline's label for each question in that question's rows, whose ids begin with its number."""
    for row in result.rows:
        row.setdefault("baselines", {})[name] = labels[int(row["id"].partition("/")[0])]
