"""The summary of a run fits a screen, and never flatters the model."""

from outlast.api.display.findings import finding_lines
from outlast.api.display.score_table import BRIEF, USUAL, score_table
from outlast.api.display.terminal import print_scores
from outlast.grading.results import EvalResult
from outlast.job.loader import read_job
from outlast.runs.journal.migrate import upgrade_score
from outlast.runs.views.quoted import quoted_score
from outlast.stats.intervals import share
from outlast.text import score_text


def status_of(evals, scores, best=None, **data):
    """A finished run on a team's server. `scores` has, by eval and step, how many of 100 rows each metric counts."""
    job = {"model": {"pretrained": "./model"}, "data": {"train": "rows.jsonl"} | data, "evals": evals, "best": best}
    settings = read_job(job).model_dump(mode="json")
    results = []
    for (name, step), counts in scores.items():
        result = EvalResult()
        for metric, count in counts.items():
            result.add(metric, share(count, 100))
        results.append({"name": name, "step": step, "state": "completed"} | vars(result))
    return {
        "run": "r7",
        "path": "runs/r7",
        "settings": settings,
        "attempts": [{}],
        "evals": results,
        "exports": [],
        "best": best and best | {"step": 9},
        "quoted": quoted_score(settings["evals"], results, 9),
    }


def start_cell(match, **counts):
    scores = {("answers", 0): counts, ("answers", 9): {"accuracy": 93, "finished": 100}}
    table = score_table(status_of({"answers": {"type": "generate", "match": match}}, scores), BRIEF)
    assert table.rows[0] == ["", "rows", "step 0", "step 9"]
    assert table.rows[1][:2] == ["answers/accuracy", "100"] and table.rows[1][3] == "0.930 (0.863 to 0.966)"
    return table.rows[1][2]


def test_the_start_is_not_shown_at_0_for_its_wording_or_for_being_cut_off():
    assert start_cell("label", accuracy=10, finished=100) == "not told the labels"
    assert start_cell("last_number", accuracy=0, finished=38) == "cut off on 62%"
    assert start_cell("exact", accuracy=0, finished=100) == "never in this wording"
    assert start_cell("last_number", accuracy=0, finished=100) == "0.000 (0.000 to 0.037)"
    assert start_cell("exact", accuracy=40, finished=99) == "0.400 (0.309 to 0.498)"


def test_a_thousand_labels_take_a_few_lines_and_can_all_be_seen(capsys):
    per_label = {f"{kind}/label {number}": 50 for number in range(1000) for kind in ("precision", "recall")}
    counts = {"accuracy": 93, "macro_f1": 90, "no_label": 1, **per_label, "finished": 100}
    scores = {("val", 9): {"loss": 5, "perplexity": 9}, ("answers", 9): counts, ("test_answers", 9): counts}
    status = status_of({"answers": {"type": "generate", "match": "label"}}, scores, test=0.1)
    print_scores(status, BRIEF)
    lines = capsys.readouterr().out.strip().splitlines()
    assert lines[0] == "Accuracy on 100 test rows: 0.930 (95% interval 0.863 to 0.966)"
    assert [line.split()[0] for line in lines[3:-1]] == ["val/loss", "answers/accuracy", "test_answers/accuracy"]
    assert lines[-1] == "  4,007 more scores: outlast status r7 --all"
    assert len(score_table(status, USUAL).rows) == 11 and len(score_table(status, None).rows) == 4011


def test_a_model_or_an_export_that_writes_no_label_is_named_under_its_accuracy():
    def cautions(of_checkpoint, of_export):
        scores = {("answers", 9): {"accuracy": 93, "no_label": of_checkpoint, "calibration_error": 5}}
        status = status_of({"answers": {"type": "generate", "match": "label"}}, scores)
        return finding_lines(status | {"exports": [{"name": "q", "metrics": {"answers/no_label": of_export}}]})[1:]

    assert cautions(0, 0) == []
    assert cautions(0, 1) == [
        "Answers that are no label: 100.0% for export q. Only outlast predict turns them into labels."
    ]
    assert "2.0% for step 9, 50.0% for export q." in cautions(2, 0.5)[0]


def test_a_score_of_the_rows_that_chose_the_checkpoint_says_so():
    scores = {("val", 9): {"loss": 5}, ("test", 9): {"loss": 6}}
    best = {"metric": "val/loss"}
    assert len(finding_lines(status_of({}, scores, best, test=0.1))) == 1
    del scores["test", 9]
    quoted, caution = finding_lines(status_of({}, scores, best))
    assert quoted.startswith("Loss on 100 validation rows") and "also chose the checkpoint" in caution
    assert finding_lines(status_of({}, scores)) == [quoted]


def test_three_right_rows_of_an_earlier_release_claim_no_certainty():
    spread = {"recall": {"rows": 3, "stderr": 0.0}, "loss": {"rows": 3, "stderr": 0.1}}
    score = upgrade_score({"metrics": {"recall": 1.0, "loss": 2.0}, "spread": spread})
    assert score_text(1.0, score["spread"]["recall"]) == "1.000 (0.439 to 1.000)"
    assert score_text(2.0, score["spread"]["loss"]) == "2.000 (1.804 to 2.196)"
    assert score_text(0.00123, {"low": 0.00101, "high": 0.00145}) == "0.00123 (0.00101 to 0.00145)"
