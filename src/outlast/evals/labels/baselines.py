"""The baselines that need no language model: the commonest label, and TF-IDF with a linear classifier."""

import json
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from outlast.data.formats.conversation import Conversation
from outlast.data.sampling.training_data import TrainingData
from outlast.data.tokenize.examples import ConversationExamples
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.evals.labels.trie import shared_length
from outlast.grading.matches.labels import MAX_LABELS
from outlast.storage import cache

_VERSION = 2
"""Raise this when the same rows would give another sample or other predictions, to void the cached ones."""
_MAX_ROWS = 20_000
_MAX_ROW_CHARS = 8_000
_MAX_CHARS = 8_000_000
# A fit takes time in proportion to its characters times its labels.
_MAX_CHARS_TIMES_LABELS = 100_000_000
_MIN_CHARS = 1_000_000
# Logistic regression holds some 25 copies of its weights, and a support vector machine one.
_MAX_LOGISTIC_WEIGHTS = 5_000_000
_MAX_WEIGHTS = 40_000_000


class LabelledText(NamedTuple):
    """A training row, as the baselines see it."""

    text: str
    """All the turns of its prompt."""
    question: str
    """The start of its last question, to show as an example."""
    answer: str


class TrainingSample(TypedDict):
    """The rows that the model trains on, or a random sample of them if they are many, as JSON."""

    rows: list[LabelledText]
    """In random order, so that the first few are a sample too."""
    total: int
    """The number of rows that the model trains on."""
    answers: list[str]
    """The different answers of all those rows' files, or more than `MAX_LABELS` of them."""


def text_of(conversation: Conversation) -> str:
    """Return the text of a row's prompt. Of a very long one it is the beginning and the end."""
    text = "\n".join(str(turn["content"]) for turn in conversation.prompt_turns)
    half = _MAX_ROW_CHARS // 2
    return text if len(text) <= _MAX_ROW_CHARS else f"{text[:half]}\n{text[-half:]}"


def training_sample(data: TrainingData, renderer: ConversationRenderer, question_chars: int) -> TrainingSample:
    """Return the sample of a job's training rows, from the cache if it has been read before."""
    made_from = [_VERSION, data.fingerprint, [split.model_dump(mode="json") for split in data.splits], question_chars]
    text = cache.cached_text("label_rows", made_from, lambda: json.dumps(_read_sample(data, renderer, question_chars)))
    sample: TrainingSample = json.loads(text)
    return sample


def _read_sample(data: TrainingData, renderer: ConversationRenderer, question_chars: int) -> TrainingSample:
    count = len(data.train)
    indices = np.random.default_rng(0).choice(count, min(count, _MAX_ROWS), replace=False)
    rank_by_place = {}
    for rank, index in enumerate(indices.tolist()):
        source_index, index_in_source = data.train.locate(index)
        examples = data.sources[source_index].all_examples
        if isinstance(examples, ConversationExamples):
            record = examples.record_of(index_in_source)
            rank_by_place[source_index, int(record["file"]), int(record["number"])] = rank

    row_by_rank = {}
    answers: set[str] = set()
    for source_index in sorted({place[0] for place in rank_by_place}):
        for entry in data.sources[source_index].prepared.source.entries(need_answer=False, whole_documents=True):
            if not isinstance(entry.parsed, tuple) or not entry.parsed[0].is_answered:
                continue
            conversation = entry.parsed[0]
            if len(answers) <= MAX_LABELS:
                answers.add(_answer_of(conversation, renderer))
            found = rank_by_place.get((source_index, entry.place.file, entry.place.number))
            if found is not None:
                question = str(conversation.prompt_turns[-1]["content"])[:question_chars]
                row_by_rank[found] = LabelledText(text_of(conversation), question, _answer_of(conversation, renderer))
    rows = _first_within([row_by_rank[rank] for rank in sorted(row_by_rank)], _MAX_CHARS)
    return {"rows": rows, "total": count, "answers": sorted(answers)}


def _answer_of(conversation: Conversation, renderer: ConversationRenderer) -> str:
    """Return a row's answer. A call of a tool is no label, and is not worth rendering."""
    return "" if "tool_calls" in conversation.last_reply else renderer.answer(conversation).strip()


def commonest_label(rows: Sequence[LabelledText]) -> str:
    """Return the answer that most rows have. Of equally common ones it is the first in the alphabet."""
    counts = Counter(row.answer for row in rows)
    return max(sorted(counts), key=counts.__getitem__)


def rows_for_tfidf(rows: list[LabelledText]) -> list[LabelledText]:
    """Return as many of the rows as TF-IDF can be fitted on in a minute or two."""
    label_count = len({row.answer for row in rows})
    return _first_within(rows, max(_MAX_CHARS_TIMES_LABELS // label_count, _MIN_CHARS))


def tfidf_predictions(rows: list[LabelledText], texts: list[str]) -> list[str]:
    """Fit TF-IDF on the rows and return its label for each text, from the cache if that has been done before."""
    made_from = [_VERSION, cache.hash_values(rows, texts)]
    return list(json.loads(cache.cached_text("tfidf", made_from, lambda: json.dumps(_fit_and_predict(rows, texts)))))


def _fit_and_predict(rows: list[LabelledText], texts: list[str]) -> list[str]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_union
    from sklearn.svm import LinearSVC

    labels, label_ids = np.unique(np.array([row.answer for row in rows], dtype=object), return_inverse=True)
    all_texts = _without_shared_words([row.text for row in rows] + texts)
    training_texts = all_texts[: len(rows)]
    options: dict[str, Any] = {"sublinear_tf": True, "max_features": _MAX_WEIGHTS // (2 * len(labels))}
    words = TfidfVectorizer(ngram_range=(1, 2), **options)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **options)
    # A vectorizer refuses texts in which it finds nothing, as the first does in single letters.
    vectorizers = [each for each in (words, characters) if any(map(each.build_analyzer(), training_texts))]
    if len(labels) == 1 or not vectorizers:
        return [commonest_label(rows)] * len(texts)
    union = make_union(*vectorizers)
    features = union.fit_transform(training_texts)
    is_small = features.shape[1] * len(labels) <= _MAX_LOGISTIC_WEIGHTS
    classifier = LogisticRegression(C=10, max_iter=200) if is_small else LinearSVC(max_iter=200, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # About the limit on iterations, and about labels with few rows.
        classifier.fit(features, label_ids)
    return list(labels[classifier.predict(union.transform(all_texts[len(rows) :]))])


def _without_shared_words(texts: list[str]) -> list[str]:
    """Remove the words with which all texts begin or end. An instruction would drown out the words that matter."""
    words = [text.split() for text in texts]
    start = shared_length(words)
    end = shared_length([of_text[start:][::-1] for of_text in words])
    return [" ".join(of_text[start : len(of_text) - end]) for of_text in words]


def _first_within(rows: list[LabelledText], max_chars: int) -> list[LabelledText]:
    """Return as many of the first rows as have at most `max_chars` characters together."""
    totals = np.cumsum([len(row.text) + len(row.answer) for row in rows])
    return rows[: int(np.searchsorted(totals, max_chars, side="right"))]
