"""What a card says of an export's worth, and what it keeps to itself."""

from support.classified import classified
from support.evals import lively_model, write_rows

from outlast.exports.card_example import without_data_row
from outlast.exports.card_findings import findings_section
from outlast.job.settings.job import Job

ANSWERS = {"answers": {"type": "generate", "match": "label"}}
JOB = Job.model_validate({"model": {"pretrained": "lab/model"}, "data": {"train": "rows.csv"}, "evals": ANSWERS})


def section_for(answers, predictions):
    return "\n".join(findings_section(JOB, {"answers": classified(answers, predictions)}, {}))


def test_a_few_labels_get_their_baselines_coverage_and_matrix():
    answers = ["a|b", "<c>"] * 20
    section = section_for(answers, ["<c>"] * 6 + answers[6:])
    assert "answers/accuracy is 0.925 (0.801 to 0.974), on 40 validation rows." in section
    assert "the model (0.925) beats TF-IDF (0.500)" in section and "| TF-IDF | 0.500 (0.352 to 0.648) |" in section
    assert "| 70% | 28 | 0.790 | 1.000 (0.879 to 1.000) |" in section
    assert "| 1. &lt;c&gt; | 20 |  |\n| 2. a\\|b | 3 | 17 |" in section


def test_no_row_is_quoted_nor_an_answer_that_few_rows_share():
    answers = ["yes", "no"] * 5 + ["Ada's address", "Bo's address", "Bo's address"]
    section = section_for(answers, ["no", "Bo's address", *answers[2:10], "yes", "yes", "yes"])
    assert section.endswith("| Right label | Predicted | Rows |\n|---|---|---|\n| yes | no | 1 |")
    assert "address" not in section and "private text" not in section


def test_a_runs_card_and_a_later_exports_have_the_same_verdict_and_no_answer_of_a_row(
    tmp_path, run_job, shared_template
):
    def rows(name, labels):
        return write_rows(tmp_path / name, [{"prompt": f"{name} {label}", "completion": label} for label in labels])

    job = {
        "model": {"pretrained": lively_model(tmp_path / "base")},
        "data": {"train": rows("a.jsonl", ["zq0", "zq1"]), "validation": rows("b.jsonl", ["zq2", "zq3"])},
        "train": {"duration": "1steps", "batch_size": 2, "precision": "fp32"},
        "evals": {"answers": ANSWERS["answers"] | {"max_new_tokens": 2}, "drift": {"type": "drift", "limit": 2}},
    }
    run = run_job(job)
    card = (tmp_path / "run/exports/model/README.md").read_text()
    assert "2 validation rows cannot tell the model" in card and "| The starting model" in card
    assert "answers to 2 general questions" in card
    assert "zq" in str(run.status()["evals"][0]["notes"]) and "zq" not in without_data_row(card)
    assert "The row's own answer is another:\n\n```\nzq" in card
    later = (run.export(to=tmp_path / "later").path / "README.md").read_text()
    assert later.partition("## Result")[2].partition("##")[0] == card.partition("## Result")[2].partition("##")[0]
