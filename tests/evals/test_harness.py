import json
import random

import pytest
from support.evals import lively_model, planned, scored, words, write_rows
from support.harness_tasks import LAST_WORD, MULTIPLE_CHOICE, harness_task
from support.jobs import check_evals
from support.templates import tokenizer_with

from outlast.errors import InputError
from outlast.evals.harness_tasks import folders_to_index
from outlast.stats.intervals import share

ROLLING = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "context"}
WRITTEN = {"output_type": "generate_until", "doc_to_text": "context", "doc_to_target": "continuation"}
WRITTEN["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 4}


def rows_file(folder, last_gold=1):
    generator = random.Random(0)
    rows = [
        {name: words(generator) for name in ("query", "context", "continuation")}
        | {"choices": [words(generator) for _ in range(3)], "gold": gold}
        for gold in (0, 1, 2, 0, 1, 2, last_gold)
    ]
    return write_rows(folder / "rows.jsonl", rows)


def test_every_kind_of_task_gets_the_harnesss_own_scores(tmp_path, model):
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    data = rows_file(tmp_path)
    kinds = {"pick": MULTIPLE_CHOICE | {"num_fewshot": 2}, "last": LAST_WORD, "roll": ROLLING, "write": WRITTEN}
    files = [harness_task(tmp_path, name, data, settings) for name, settings in kinds.items()]
    ours = scored(model, type="harness", tasks=files, limit=5, batch_size=3)

    loaded = TaskManager(include_defaults=False).load(files)
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(1234)
    theirs = evaluate(HFLM(str(model), device="cpu"), loaded, limit=5, bootstrap_iters=10)
    expected = {
        f"{task}/{name.removesuffix(',none')}": value
        for task, values in theirs["results"].items()
        for name, value in values.items()
        if name.endswith(",none") and "_stderr" not in name
    }
    assert len(expected) == 8 and ours.metrics == pytest.approx(expected, rel=1e-3)
    assert ours.spread["pick/acc"]["stderr"] == pytest.approx(theirs["results"]["pick"]["acc_stderr,none"])
    assert ours.estimate("pick/acc") == share(round(5 * ours.metrics["pick/acc"]), 5)
    assert ours.spread["last/perplexity"]["lower_is_better"]
    picked = [row["correct"] for row in ours.rows if row["id"].startswith("pick/")]
    assert picked == [bool(sample["acc"]) for sample in theirs["samples"]["pick"]]
    assert len({row["id"] for row in json.loads(json.dumps(ours.rows, allow_nan=False))}) == 20


def test_the_hash_of_a_task_repeats_and_its_metrics_are_known(tmp_path, model):
    evals = {"it": {"type": "harness", "tasks": harness_task(tmp_path, "pick", rows_file(tmp_path), MULTIPLE_CHOICE)}}

    def check(metric):
        return check_evals(planned(model, evals=evals, exports={"m": {"max_drop": {"metric": metric, "relative": 0}}}))

    assert check("it/pick/acc") == check("it/pick/acc_norm")
    assert check("it/pick/acc")[1] == {"it/pick/acc": "max", "it/pick/acc_norm": "max"}
    with pytest.raises(InputError, match="will not report"):
        check("it/pick/accuracy")


@pytest.mark.parametrize(
    ("gold", "change", "message"),
    [(7, {}, "row 7 of pick"), (1, {"doc_to_text": "{{question}}"}, "question"), (1, {"test_split": "dev"}, "dev")],
)
def test_a_task_that_would_fail_is_refused(tmp_path, model, gold, change, message):
    task = harness_task(tmp_path, "pick", rows_file(tmp_path, gold), MULTIPLE_CHOICE | change)
    with pytest.raises(InputError, match=message) as caught:
        check_evals(planned(model, evals={"it": {"type": "harness", "tasks": task}}))
    assert caught.value.key == "evals.it.tasks"


def test_an_unknown_task_is_refused_with_the_nearest_name(model):
    with pytest.raises(InputError, match=r"no task helaswag\. Did you mean hellaswag"):
        check_evals(planned(model, evals={"it": {"type": "harness", "tasks": "helaswag"}}))


def test_a_name_is_found_without_indexing_every_task():
    folders = {folder.name for folder in folders_to_index(["truthfulqa_mc2", "ai2_arc"], "tasks")}
    assert {"truthfulqa", "arc"} <= folders and len(folders) < 10


@pytest.mark.long
def test_every_name_that_the_harness_knows_is_found():
    from lm_eval.tasks import TaskManager

    index = TaskManager().task_index
    for name in [*random.Random(0).sample(sorted(index), 3), "mmlu", "gsm8k", "lambada"]:
        files = [index[task].yaml_path for task in (index[name].tags if not index[name].yaml_path else [name])]
        folders = folders_to_index([name], "tasks")
        assert all(any(file.is_relative_to(folder) for folder in folders) for file in files), name


def test_with_the_chat_template_it_has_the_harnesss_own_scores_too(tmp_path):
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = lively_model(tmp_path / "model", chat_template=tokenizer_with("smollm2").chat_template)
    kinds = {"last": LAST_WORD | {"num_fewshot": 1}, "write": WRITTEN}
    files = [harness_task(tmp_path, name, rows_file(tmp_path), settings) for name, settings in kinds.items()]
    ours, plain = (scored(model, type="harness", tasks=files, limit=3, chat_template=it) for it in (True, False))
    loaded = TaskManager(include_defaults=False).load(files)
    loaded["tasks"]["last"].set_fewshot_seed(1234)
    chat = {"apply_chat_template": True, "fewshot_as_multiturn": True}
    theirs = evaluate(HFLM(str(model), device="cpu"), loaded, limit=3, bootstrap_iters=10, **chat)
    expected = pytest.approx(theirs["results"]["last"]["perplexity,none"], rel=1e-3)
    assert ours.metrics["last/perplexity"] == expected != plain.metrics["last/perplexity"]
    written = [row["prediction"] for row in ours.rows if row["id"].startswith("write/")]
    assert written == [sample["filtered_resps"][0] for sample in theirs["samples"]["write"]]
