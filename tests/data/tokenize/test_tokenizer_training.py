import json
import math

import numpy as np
import pytest
from support.killing import assert_same_bits, kills
from support.training import plan_of
from transformers import AutoTokenizer

from outlast.data.tokenize import tokenizer_corpus
from outlast.errors import InputError
from outlast.models.chat.byte_level import token_bytes

TEXT = "".join(f"The {n}th café sells {'naïve 世界 '[n % 9 :]} and {n * 7 % 13} tarts.\n" for n in range(400))


@pytest.fixture
def job(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return {
        "model": {"architecture": {"model_type": "qwen3", "depth": 1}, "tokenizer": {"vocab_size": 290}},
        "data": {"train": str(tmp_path / "text.txt"), "seq_len": 32, "validation": 0.1},
        "train": {"duration": "4steps", "batch_size": 4, "precision": "fp32"},
        "evals": {"val": {"every": "100%"}},
    }


def test_it_is_the_same_each_time_and_loses_no_text(job, tmp_path, monkeypatch):
    plans = []
    for cache in "ab":
        monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path / cache))
        plans.append(plan_of(job))
    tokenizer, unseen = plans[0].tokenizer, "  Ünseen 🙂\r\n\ttext 123 "
    assert plans[0].job == plans[1].job and len(tokenizer) == 290
    assert len(tokenizer.encode(TEXT)) < 0.6 * len(TEXT.encode())
    assert tokenizer.decode(tokenizer.encode(unseen)) == unseen
    assert token_bytes(tokenizer)[tokenizer.encode(TEXT + unseen)].sum() == len((TEXT + unseen).encode())


def test_the_sample_is_bounded_and_takes_from_every_source(job, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_corpus, "SAMPLE_CHARS", 600)
    (tmp_path / "text.txt").write_text(" early" * 100 + " late" * 10_000)
    (rows := tmp_path / "rows.jsonl").write_text((json.dumps({"prompt": "a zebra", "completion": "b"}) + "\n") * 9)
    job["data"]["train"] = [job["data"]["train"], str(rows)]
    plan = plan_of(job)
    assert [len(plan.tokenizer.encode(word)) == 1 for word in (" early", " zebra", " late")] == [True, True, False]
    assert any("has only enough for" in warning for warning in plan.warnings)


def test_what_it_cannot_serve_is_refused(job, tmp_path):
    np.save(tmp_path / "shard.npy", np.arange(100, dtype=np.uint16))
    for change, message in (
        ({"data": {"train": str(tmp_path / "shard.npy")}}, "holds tokens"),
        ({"model": {"pretrained": "any", "tokenizer": {"vocab_size": 300}}}, "add_tokens"),
        ({"model": job["model"] | {"tokenizer": {"vocab_size": 100}}}, "tokenizer.vocab_size: .* 260"),
        ({"model": job["model"] | {"tokenizer": {"vocabsize": 300}}}, "Did you mean model.tokenizer.vocab_size"),
        ({"model": job["model"] | {"tokenizer": {"vocab_size": 300, "merges": "1 999"}}}, "not a run's own"),
    ):
        with pytest.raises(InputError, match=message):
            plan_of(job | change)


def test_a_run_keeps_it_for_resumes_branches_and_exports(job, run_job, tmp_path):
    run = run_job(job, "exports={hf: {}, gguf: {format: gguf}}", *kills(tmp_path / "run", [2], every=2))
    assert_same_bits(run, run_job(job | {"evals": {}, "exports": {}}, dir=tmp_path / "calm"))
    status, tokenizer = run.status(), plan_of(job).tokenizer
    assert status["settings"]["model"]["tokenizer"] == {"vocab_size": 290}
    assert status["settings"]["train"]["optimizer"] == "muon"
    scores = next(each["metrics"] for each in status["evals"] if each["name"] == "val")
    bytes_each = len(TEXT.encode()) / len(tokenizer.encode(TEXT))
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] / math.log(2) / bytes_each, rel=0.03)
    for export in status["exports"]:
        assert export["metrics"]["val/bits_per_byte"] == pytest.approx(scores["bits_per_byte"], rel=0.01)
    exported = AutoTokenizer.from_pretrained(next(each["path"] for each in status["exports"] if each["name"] == "hf"))
    assert exported.encode(TEXT) == tokenizer.encode(TEXT)
    asked = exported.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert (
        asked == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n" and len(exported.encode("<|im_end|>")) == 1
    )

    (other := tmp_path / "other.txt").write_text("Quite another text. " * 200)
    changes = f"data.train={other}", "train.duration=5steps", "exports={}"
    branch = run_job(job, *changes, dir=tmp_path / "branch", parent=run.path)
    assert branch.state == "completed" and branch.settings["model"] == run.settings["model"]
