"""Published and measured values for SmolLM2-135M-Instruct."""

import pytest
from support.evals import scored
from support.harness_tasks import LAST_WORD, MULTIPLE_CHOICE, harness_task

pytestmark = pytest.mark.long
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_lambada_and_piqa_have_the_harnesss_published_scores(tmp_path, real_data):
    lambada = real_data / "eval/lambada_openai_500.jsonl"
    tasks = [
        harness_task(tmp_path, "lambada", lambada, LAST_WORD),
        harness_task(tmp_path, "piqa", real_data / "eval/piqa.jsonl", MULTIPLE_CHOICE),
    ]
    harness = scored(MODEL, type="harness", tasks=tasks, limit=100).metrics
    assert (harness["lambada/acc"], harness["piqa/acc"], harness["piqa/acc_norm"]) == (0.35, 0.68, 0.72)
    icl = scored(MODEL, type="icl", dataset_uri=str(lambada), icl_task_type="language_modeling", limit=100)
    assert icl.metrics == {"0-shot/accuracy": 0.35}
