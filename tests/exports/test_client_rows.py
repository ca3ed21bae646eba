"""Which of a job's rows the card shows and `verify --runtime` sends."""

import pytest
from support.evals import lively_model, planned, write_rows
from support.jobs import data_of

from outlast.exports.client_rows import client_rows


@pytest.mark.parametrize("is_named", [False, True], ids=["listed", "named"])
def test_the_files_of_a_loss_eval_give_the_rows(tmp_path, is_named):
    files = {
        name: write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"Is it {name}?", "completion": "Yes."}])
        for name in ("early", "late")
    }
    evals = {"it": {"type": "loss", "data": files if is_named else list(files.values())}}
    plan = planned(lively_model(tmp_path / "model"), evals=evals)
    origin, rows = client_rows(plan.job, data_of(plan.job), plan.tokenizer)
    assert origin == "rows of eval it"
    assert [row.request.messages[-1]["content"] for row in rows] == ["Is it early?", "Is it late?"]
