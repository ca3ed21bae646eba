"""How likely each label is for each row, going by all the other rows.

A model that is trained for several epochs learns wrong labels by heart. This classifier cannot, since it never sees the
label of the row that it judges. It is a kernel ridge regression, for which leaving out each row in turn has an exact
formula. Two rows are alike to it if they share words and parts of words, or if the model's vectors of them are close.
"""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize, scale

WRONG_SHARE = 0.1
"""The share of labels that is taken to be wrong, before any evidence."""
_RIDGE = 0.3
_LEAST_WEIGHT = 0.01
_MAX_SHARPNESS = 50
# The memory grows with the square of the rows, and the time with their cube.
_MAX_BLOCK_ROWS = 6000
_MAX_TEXT_CHARACTERS = 4000


def left_out_log_probs(texts: list[str], vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's log-probability of each label, from the other rows. `labels` are numbers from 0."""
    label_count = int(labels.max()) + 1
    log_probs = np.empty((len(labels), label_count))
    block_count = -(-len(labels) // _MAX_BLOCK_ROWS)
    by_label = np.argsort(labels, kind="stable")
    for block in range(block_count):
        rows = by_label[block::block_count]
        similarity = _similarity([texts[row][:_MAX_TEXT_CHARACTERS] for row in rows], vectors[rows])
        first = _predict_each_from_others(similarity, labels[rows], label_count, np.ones(len(rows)))
        # Wrong labels mislead about their neighbours, so in a second round each row counts as far as it is believed.
        belief = 1 - chance_wrong(first[np.arange(len(rows)), labels[rows]], label_count)
        log_probs[rows] = _predict_each_from_others(similarity, labels[rows], label_count, belief.clip(_LEAST_WEIGHT))
    return log_probs


def chance_wrong(log_prob_of_given: np.ndarray, label_count: int) -> np.ndarray:
    """Return the chance that each given label is wrong, if `WRONG_SHARE` of all labels were changed at random."""
    right, wrong = _ways_to_be_given(log_prob_of_given, label_count)
    return np.asarray(wrong / (right + wrong))


def _ways_to_be_given(log_prob_of_given: np.ndarray, label_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability that each row has its label rightly, and the probability that it has it by mistake."""
    probability = np.exp(log_prob_of_given)
    return (1 - WRONG_SHARE) * probability, WRONG_SHARE * (1 - probability) / (label_count - 1)


def _similarity(texts: list[str], vectors: np.ndarray) -> np.ndarray:
    """Return how alike each two rows are: half by the model's vectors, and a quarter each by words and by letters."""
    unit_vectors = normalize(scale(vectors.astype(np.float64)))
    similarity = unit_vectors @ unit_vectors.T / 2
    if any(text.strip() for text in texts):
        words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
        letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        for vectorizer in (words, letters):
            features = vectorizer.fit_transform(texts)
            similarity += (features @ features.T).toarray() / 4
    return np.asarray(similarity)


def _predict_each_from_others(
    similarity: np.ndarray, labels: np.ndarray, label_count: int, weights: np.ndarray
) -> np.ndarray:
    """Return the log-probabilities that a fit to all other rows, with these weights, gives each row."""
    rows = np.arange(len(labels))
    targets = np.full((len(labels), label_count), -1 / label_count)
    targets[rows, labels] += 1
    inverse = np.linalg.inv(similarity + np.diag(_RIDGE / weights))
    scores = targets - inverse @ targets / inverse.diagonal()[:, None]

    def surprise(sharpness: float) -> float:
        log_prob_of_given = log_softmax(sharpness * scores, axis=1)[rows, labels]
        return -float(np.log(sum(_ways_to_be_given(log_prob_of_given, label_count))).sum())

    sharpness = minimize_scalar(surprise, bounds=(0, _MAX_SHARPNESS), options={"xatol": 0.05}).x
    return np.asarray(log_softmax(sharpness * scores, axis=1))
