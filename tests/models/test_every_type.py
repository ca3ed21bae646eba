"""A tiny model of every causal type in transformers. With OUTLAST_WRITE_DOCS set, this rewrites the manual's table."""

import os
import re
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from support.families import export_here, logits_of, save_tiny, stock_model, train_here
from support.training import plan_of, small_job, write_rows
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.models.families import FAMILIES, WITH_TOWERS
from outlast.models.loading.loader import load_folder
from outlast.workers.prepare import prepare

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(3600)]
PAGE = Path(__file__).parents[2] / "docs" / "reference" / "models.md"
FAST, WORKS = "Work, with [packed rows](../design/kernels.md)", "Work, on transformers' own forward pass"
REFUSED, UNTRIED = "Refused by `check`", "Not tried: no tiny model was made that stock transformers runs"


def outcome(model_type, folder):
    try:
        before = logits_of(stock_model(save_tiny(folder / "start", model_type)))
    except Exception:
        return UNTRIED
    rows, exports = write_rows(folder / "rows.jsonl", 3), {"hf": {"format": "hf"}}
    job = small_job(folder / "start", rows, model={"lora": {}}, train={"lr": 3e-3}, exports=exports)
    try:
        prepare(read_job(job))
    except InputError:
        return REFUSED
    plan, learner, _ = train_here(job)
    ours, exported = logits_of(learner.strategy.model), stock_model(export_here(plan, learner, "hf", folder / "hf"))
    assert not torch.equal(ours, before)
    torch.testing.assert_close(logits_of(exported), ours, atol=1e-4 * max(1, float(ours.abs().max())), rtol=0)
    # No token sees a later one.
    torch.testing.assert_close(logits_of(exported, last=90)[:, :-1], logits_of(exported)[:, :-1], atol=1e-4, rtol=1e-4)
    try:
        prepare(read_job(small := job | {"exports": {"it": {"format": "int4"}}}))
    except InputError:
        pass
    else:
        written = export_here(plan := plan_of(small), learner, "it", folder / "int4")
        assert logits_of(load_folder(plan.job.model_spec, written, plan.tokenizer, "fp32", "cpu")).isfinite().all()
    return FAST if model_type in FAMILIES | WITH_TOWERS else WORKS


def test_each_type_trains_and_exports_or_is_refused_by_check(tmp_path, subtests):
    found = defaultdict(list)
    for model_type in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        with subtests.test(model_type):
            found[outcome(model_type, tmp_path / model_type)].append(model_type)
    working = len(found[FAST] + found[WORKS])
    assert working >= 0.9 * (working + len(found[REFUSED]))

    rows = [f"| {it} | {len(found[it])} | {', '.join(found[it])} |" for it in (FAST, WORKS, REFUSED, UNTRIED)]
    table = "\n".join([f"| In transformers {version('transformers')} | Types | `model_type` |", "|---|---|---|", *rows])
    if os.environ.get("OUTLAST_WRITE_DOCS"):
        PAGE.write_text(re.sub(r"\| In transformers .*\n(\|.*\n)*", f"{table}\n", PAGE.read_text()))
    assert table in PAGE.read_text()
