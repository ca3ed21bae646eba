import runpy
from pathlib import Path

import pytest

TRAINERS = Path(__file__).with_name("trainers.py")


@pytest.fixture
def train(run_job, tmp_path):
    def train(how):
        job = {"entrypoint": f"{TRAINERS}:main", "params": {"how": how, "out": str(tmp_path / "out")}}
        return run_job(job, "checkpoint.every=4steps", "compute.max_failures=0")

    return train


def ending(run):
    status = run.status()
    assert run.state == "completed", "\n".join(line["text"] for line in run.logs())
    return status["checkpoints"][-1]["step"], [row["step"] for row in run.metrics()], status["warnings"]


@pytest.mark.parametrize(("how", "last"), [("epoch", 10), ("within a step", 3), ("exhausted", 5)])
def test_the_last_step_is_kept_when_trainer_stops_early(train, how, last):
    assert ending(train(how)) == (last, list(range(1, last + 1)), [])


def test_early_stopping_keeps_its_count_over_a_restart_and_stays_stopped(train):
    status = train("patience").status()
    assert status["message"].endswith("interrupted") and status["checkpoints"][-1]["step"] == 4
    assert train("patience").status()["message"].endswith("after training")
    assert ending(train("patience")) == (6, [1, 2, 3, 4, 5, 6], [])


def test_the_run_warns_where_a_resume_cannot_be_exact(train):
    (warning,) = ending(train("second pass"))[2]
    assert "ignore_data_skip" in warning and "second pass" in warning


def test_state_outside_the_checkpoint_is_found(tmp_path):
    import datasets
    from tokenizers import Tokenizer, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    from outlast.integrations.trainer_exactness import inexact_resume_reasons

    def found(trainer):
        return " ".join(inexact_resume_reasons(trainer, trainer.get_train_dataloader()))

    make, rows, stateful = map(runpy.run_path(TRAINERS).get, ("make", "rows", "Stateful"))
    prompts = datasets.Dataset.from_dict({"prompt": ["a"] * 8})
    assert not found(make(tmp_path, rows())) and not found(make(tmp_path, prompts.to_iterable_dataset()))
    assert "state of Stateful" in found(make(tmp_path, stateful(rows())))
    words = Tokenizer(models.WordLevel({"a": 0, "end": 1}, "a"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
    model = GPT2LMHeadModel(GPT2Config(vocab_size=2, n_embd=4, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1))
    config = GRPOConfig(tmp_path, use_cpu=True, bf16=False)
    assert "GRPOTrainer trains on" in found(GRPOTrainer(model, len, config, prompts, processing_class=tokenizer))


@pytest.mark.slow
def test_another_number_of_ranks_is_refused_unless_a_step_keeps_its_rows(run_job, tmp_path):
    def train(ranks, accumulated):
        (tmp_path / "accumulated").write_text(str(accumulated))
        job = {"entrypoint": f"{TRAINERS}:main", "params": {"how": "any ranks", "out": str(tmp_path / "out")}}
        return run_job(job, "checkpoint.every=1steps", "compute.max_failures=0", f"compute.ranks={ranks}")

    assert train(2, accumulated=1).status()["message"].endswith("interrupted")
    assert "so that a step has 4 rows" in train(1, accumulated=1).status()["message"]
    assert ending(train(1, accumulated=2))[:2] == (6, [1, 2, 3, 4, 5, 6])
