"""A classifier's result, judged by the real match, from predictions that a test makes up."""

from outlast.evals.labels import report
from outlast.grading.matches.base import Reference
from outlast.grading.matches.labels import LabelMatch
from outlast.grading.results import EvalResult


def classified(answers, predictions, tfidf=None):
    """Wrong predictions are the less sure. TF-IDF gives the first answer to every row, unless its answers are given."""
    result = EvalResult()
    for index, prediction in enumerate(predictions):
        origin = {"id": str(index), "file": "/data/rows.csv", "line": index + 2, "key": f"{index:016x}"}
        result.rows.append(origin | {"input": f"private text {index}", "prediction": prediction, "finished": True})
    LabelMatch([Reference("", answer) for answer in answers], "evals.answers").score(result)
    for index, row in enumerate(result.rows):
        row["confidence"] = 0.4 * row["correct"] + 0.3 + 0.3 * index / len(answers)
        row["baselines"] = {"tfidf": tfidf[index] if tfidf else answers[0]}
    result.add("calibration_error", report.calibration_error(result.rows), lower_is_better=True)
    result.details = {"confusions": report.confusions(result.rows), "coverage": report.coverage_curve(result.rows)}
    return result
