"""What the pages say of a model's worth: its score, baselines, confusions, suspect rows, drift and rivals."""

import shutil
from pathlib import Path

from playwright.sync_api import expect
from support.classified import classified
from support.pages import chart, tab
from support.written_runs import WrittenRun

from outlast.grading.results import EvalResult
from outlast.runs import layout
from outlast.server.dashboard.local import local_app

HTML = "<img src=x> & #?"
ANSWERS = {"type": "generate", "match": "label"}
CLASSIFIER = {"data": {"train": "rows.csv", "test": 0.1}, "evals": {"answers": ANSWERS, "drift": {"type": "drift"}}}


def classifier_run(folder, result, **options):
    run = WrittenRun(folder, **CLASSIFIER | options).attempt(9)
    return run.score("answers", 9, result).score("test_answers", 9, result).end()


def test_a_classifier_opens_at_its_verdict_and_leads_from_a_confusion_to_its_rows(tmp_path, page, serve):
    answers = ["card", HTML] * 20
    run = classifier_run(tmp_path / "a", classified(answers, [HTML, HTML] * 3 + answers[6:]))
    drift = EvalResult(rows=[{"input": "Boil an egg?", "before": "Use water.", "prediction": HTML}, {"input": "More?"}])
    drift.add_mean("kl", [1.5, 2.5])
    drift.add_mean("same_token", [0.2, 0.4])
    run.score("drift", 9, drift)
    page.goto(serve(local_app(str(tmp_path))) + "#run=a")
    expect(page.locator(".verdict")).to_contain_text("On 40 test rows, the model (0.925) beats TF-IDF (0.500)")
    expect(page.locator(".tile").first).to_have_text("test_answers/accuracy0.9250.801 to 0.97440 test rows, step 9")
    baselines, coverage, confusions, labels, forgotten = (page.locator("section").nth(index) for index in range(5))
    expect(baselines.locator("tbody tr")).to_have_text(
        ["this model0.925 (0.801 to 0.974)", "TF-IDF0.500 (0.352 to 0.648)"]
    )
    expect(coverage).to_contain_text("The surest 70% (28 rows, confidence from 0.790) have accuracy 1.000")
    expect(coverage.locator("circle")).to_have_count(20)
    expect(confusions.locator("td.count")).to_have_text(["20", "", "3", "17"])
    expect(labels.locator("tbody tr").first).to_contain_text(f"card3 as {HTML}200.8500.640 to 0.948")
    expect(forgotten.locator("tbody td")).to_have_text(["Boil an egg?", "Use water.", HTML])
    assert page.locator("main img").count() == 0

    confusions.get_by_role("link", name="3").click()
    expect(page.locator("tbody td:first-child")).to_have_text(["rows.csv:2", "rows.csv:4", "rows.csv:6"])
    expect(page.locator("th")).to_contain_text(["prediction", "answer", "confidence", "tfidf"])
    page.get_by_role("button", name=f"card as {HTML}").click()
    expect(page.locator("tbody tr")).to_have_count(40)

    expect(tab(page, "Audit")).to_contain_text(f"outlast audit {tmp_path}/a")
    place = {"file": "/data/rows.csv", "line": 7, "answer": "card"}
    suspect = place | {"input": HTML, "prediction": "fee", "suspicion": 0.9, "likely": True, "held_out": False}
    conflict = {"input": "Twice?", "rows": [place, place | {"line": 8, "answer": "fee"}]}
    audit = {"step": 9, "rows": 400, "likely": 1, "suspects": [suspect], "conflicts": [conflict]}
    run.store.write_json(layout.LATEST_AUDIT, audit)
    rows = [f"0.90likelyrows.csv:7{HTML}cardfee", "Twice?rows.csv:7card", "rows.csv:8fee"]
    expect(page.locator("tbody tr")).to_have_text(rows)


def test_a_thousand_labels_fit_a_narrow_screen_and_any_can_be_found(tmp_path, page, serve):
    answers = [f"label {number}" for number in range(1000)] + ["label 7"] * 5
    classifier_run(tmp_path / "a", classified(answers, answers[:950] + ["label 8"] * 55))
    page.set_viewport_size({"width": 420, "height": 800})
    page.goto(serve(local_app(str(tmp_path))) + "#run=a")
    expect(page.locator(".matrix td.label").nth(0)).to_have_text("1 label 7")
    expect(page.locator(".matrix td.label")).to_have_count(14)
    page.get_by_placeholder("Find a label").fill("label 123")
    expect(page.locator("section").last.locator("tbody tr")).to_contain_text(["label 12311.000"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    expect(tab(page, "Scores").locator("table").first.locator("th")).to_have_count(7)
    tab(page, "Curves")
    expect(chart(page, "answers/accuracy")).to_be_visible()
    expect(page.locator(".chart")).to_have_count(4)


def test_compare_says_which_run_is_better_only_where_their_rows_pair(tmp_path, page, serve):
    answers = ["yes", "no"] * 20
    for name, wrong in (("a", 10), ("b", 1), ("c", 9)):
        classifier_run(tmp_path / name, classified(answers, ["neither"] * wrong + answers[wrong:]))
    classifier_run(tmp_path / "d", classified(answers[:30], answers[:30]), keys={"eval/test_answers": "1" * 16})
    classifier_run(tmp_path / "e", classified(answers[::-1], answers[::-1]))
    page.goto(serve(local_app(str(tmp_path))) + "#" + "&".join(f"compare={name}" for name in "abcde"))
    expect(page.locator(".verdict")).to_contain_text(
        [
            "b is better than a. b wins 9 and loses 0 of the 40 rows that both held out, "
            "and its test_answers/accuracy differs by +0.225 (0.1",
            "40 rows cannot tell a from c. c wins 1 and loses 0",
            "They were scored on different rows by test_answers. To compare them fairly, run outlast diff.",
            "They expect different answers to the same rows.",
        ]
    )


def test_every_tab_of_a_released_run_still_shows(tmp_path, page, serve):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/release-0.2.0", tmp_path / "runs", symlinks=True)
    url = serve(local_app(str(tmp_path / "runs")))
    ids = [run["id"] for run in page.request.get(url.replace("/?", "/api/dashboard/runs?")).json()["runs"]]
    assert ids
    for run_id in ids:
        assert page.request.get(url.replace("/?", f"/api/dashboard/results?run={run_id}&")).ok
    page.goto(f"{url}#run={ids[0]}")
    for name in ("Scores", "Answers", "Exports"):
        expect(tab(page, name).locator("table, .empty").first).to_be_visible()
    page.goto(f"{url}#" + "&".join(f"compare={run_id}" for run_id in ids))
    expect(page.locator("main")).to_contain_text("Data and settings that differ")
