"""Ranking a run's rows by how likely their answers are to be wrong."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from outlast.api.audit.evidence import Witness
from outlast.api.audit.label_noise import chance_wrong, left_out_log_probs
from outlast.api.audit.rows import AnsweredRow, find_conflicts, fold, read_answered_rows
from outlast.api.diff.sides import Side
from outlast.api.models.run_models import local_export_folder, model_at, trained_keys_of
from outlast.data.sampling.prompt_groups import NO_KEYS
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.devices.hardware import default_device
from outlast.exports.formats import FORMATS
from outlast.grading.matches.labels import MAX_LABELS
from outlast.kernels.backends import backend_for_scoring
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.loading.loader import load_model
from outlast.models.precision import eval_precision
from outlast.runs.views.audits import Suspect
from outlast.storage.records import Json
from outlast.training.objectives import data_spec

# Answers are labels if most rows have one that at least so many rows have.
_ROWS_OF_A_LABEL = 3
_SHARE_WITH_LABELS = 0.8
_LISTED_SHARE = 0.15
_FEWEST_LISTED = 20
_MOST_LISTED_LABELS = 500
_MOST_LISTED_TEXTS = 50
# A model is too sure of its mistakes, so its doubt of a label counts only up to a probability of 1%.
_MAX_DOUBT = -math.log(0.01)
_OUTLIER_DEVIATIONS = 3
_FEWEST_ROWS_OF_A_KIND = 10
_LEAST_SPREAD = 0.05


class Ranking(NamedTuple):
    """What the evidence says of every row."""

    suspicion: np.ndarray
    """From 0 to 1. Above a half, the answer is likely wrong."""
    suggested: Sequence[str | None]
    most_listed: int


def find_suspects(side: Side, limit: int | None) -> tuple[list[Suspect], list[Json], int]:
    """Return the most suspect rows of a run's files, the prompts with different answers, and the number of rows."""
    with ExitStack() as stack:
        run_model = stack.enter_context(model_at(side.run, 0 if side.export else side.step, with_rows=False))
        job = run_model.job
        spec = job.model_spec
        tokenizer = load_tokenizer(spec)
        renderer = ConversationRenderer(ChatTemplate(tokenizer))
        trained = trained_keys_of(side.run)
        rows = read_answered_rows(data_spec(job), renderer, NO_KEYS if trained is None else trained)

        device = default_device()
        precision = eval_precision("auto", spec, device)
        if side.export:
            folder = local_export_folder(side.run, side.export, stack)
            model = FORMATS[job.exports[side.export].format].load(spec, folder, tokenizer, precision, device)
        else:
            model = load_model(spec, tokenizer, run_model.weights, precision, device)
        witness = Witness(model, backend_for_scoring(model, spec), renderer)
        answers = [witness.answer_tokens(row) for row in rows]
        rank = _rank_labels if _are_labels(rows) else _rank_texts
        ranking = rank(rows, answers, witness)
        listed = np.argsort(-ranking.suspicion, kind="stable")[: limit or _rows_to_list(ranking)].tolist()
        predictions = witness.answers([rows[index] for index in listed], [len(answers[index]) for index in listed])

    suspects = [
        Suspect(
            file=rows[index].place["file"],
            line=rows[index].place["line"],
            input=rows[index].prompt.text,
            answer=rows[index].answer,
            prediction=prediction,
            suggested=ranking.suggested[index],
            suspicion=float(ranking.suspicion[index]),
            likely=bool(ranking.suspicion[index] > 0.5),
            held_out=None if trained is None else rows[index].is_held_out,
        )
        for index, prediction in zip(listed, predictions, strict=True)
    ]
    return suspects, find_conflicts(rows), len(rows)


def _rows_to_list(ranking: Ranking) -> int:
    """Return how many rows to list by default: all that are likely wrong, and enough others to see the doubt fade."""
    others = max(round(_LISTED_SHARE * len(ranking.suspicion)), _FEWEST_LISTED)
    return max(int((ranking.suspicion > 0.5).sum()), min(others, ranking.most_listed))


def _are_labels(rows: Sequence[AnsweredRow]) -> bool:
    counts = Counter(fold(row.answer) for row in rows)
    repeated = sum(count for count in counts.values() if count >= _ROWS_OF_A_LABEL)
    return 2 <= len(counts) <= MAX_LABELS and repeated >= _SHARE_WITH_LABELS * len(rows)


def _rank_labels(rows: Sequence[AnsweredRow], answers: list[list[int]], witness: Witness) -> Ranking:
    """Rank a classifier's rows by how unlikely the other rows make their labels, and by the model's own doubt.

    The model's doubt is fair only on held-out rows. So it counts for as much as the other rows leave unexplained: for
    little where a row's topic gives its label, and fully where the label takes reasoning.
    """
    spellings = Counter(row.answer.strip() for row in rows)
    names = {fold(spelling): spelling for spelling, _ in reversed(spellings.most_common())}
    numbers = {label: number for number, label in enumerate(names)}
    labels = np.array([numbers[fold(row.answer)] for row in rows])
    questions = [row.question for row in rows]
    log_probs = left_out_log_probs(questions, witness.vectors(questions), labels)
    likeliest = log_probs.argmax(axis=1)

    errors_of_commonest = 1 - np.bincount(labels).max() / len(rows)
    unexplained = min(np.mean(likeliest != labels) / errors_of_commonest, 1)
    doubt = np.fmin(witness.losses(rows, answers, "Scoring the answers"), _MAX_DOUBT)
    log_prob_of_given = log_probs[np.arange(len(rows)), labels] - unexplained * doubt
    spelled = list(names.values())
    return Ranking(chance_wrong(log_prob_of_given, len(names)), [spelled[n] for n in likeliest], _MOST_LISTED_LABELS)


def _rank_texts(rows: Sequence[AnsweredRow], answers: list[list[int]], witness: Witness) -> Ranking:
    """Rank rows whose answers are free text, by how much of an answer's loss is left once its own prompt is known.

    A hard answer has a high loss too, but a far lower one after its own prompt than after another row's.
    """
    order = np.random.default_rng(0).permutation(len(rows))
    other_of = dict(zip(order.tolist(), np.roll(order, 1).tolist(), strict=True))
    own = witness.losses(rows, answers, "Scoring the answers")
    after_other = witness.losses([rows[other_of[row]] for row in range(len(rows))], answers, "Scoring other prompts")
    is_held_out = np.array([row.is_held_out for row in rows])
    # The 1 keeps an answer that needs no prompt, such as a stock refusal, from dividing by next to nothing.
    deviations = _deviations(own / (after_other + 1), is_held_out)
    return Ranking(expit(deviations - _OUTLIER_DEVIATIONS), [None] * len(rows), _MOST_LISTED_TEXTS)


def _deviations(values: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """Return how many robust standard deviations each value lies above the median of its own kind of row."""
    deviations = np.zeros(len(values))
    for kind in (is_held_out, ~is_held_out):
        peers = values[kind] if kind.sum() >= _FEWEST_ROWS_OF_A_KIND else values
        median, upper = np.nanquantile(peers, [0.5, 0.84])
        deviations[kind] = (values[kind] - median) / max(upper - median, _LEAST_SPREAD)
    return np.nan_to_num(deviations)
