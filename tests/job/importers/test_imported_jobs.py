"""Imported jobs run, with local data and a tiny model of the same architecture."""

import json
from pathlib import Path

import pytest
from support.harness_tasks import MULTIPLE_CHOICE, harness_task
from support.jobs import spec_of
from support.models import tiny_model

from outlast.job.importers.convert import convert
from outlast.job.loader import read_job
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.sizes import model_sizes


def save(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def imported(tmp_path):
    def imported(*paths, **values):
        (tmp_path / "job.yaml").write_text(convert(list(paths), {name: str(v) for name, v in values.items()})[0])
        return tmp_path / "job.yaml"

    return imported


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return tiny_model(
        tmp_path_factory.mktemp("phi3"), "phi3", hidden_size=256, intermediate_size=256, num_hidden_layers=1
    )


def finished(run):
    status = run.status()
    assert status["state"] == "completed", run.events()
    assert all(result["state"] == "completed" for result in status["evals"])
    assert all(Path(export["path"], "README.md").exists() for export in status["exports"])
    return {export["name"] for export in status["exports"]}, {
        (e["name"], e["step"]): e["metrics"] for e in status["evals"]
    }


def test_a_foundry_job_trains_scores_its_gauntlet_and_exports(imported, run_job, tmp_path):
    for split in ("train", "test"):
        save(tmp_path / f"data/{split}.jsonl", [{"prompt": f"{split} {n}", "response": "yes"} for n in range(8)])
    save(tmp_path / "data/colours.jsonl", [{"query": q, "choices": ["blue", "red"], "gold": 0} for q in ("Sky", "Sea")])
    job = imported(Path(__file__).with_name("foundry_finetune.yaml"), BASE_MODEL=tiny_model(tmp_path / "model"))
    exports, results = finished(run_job(job))
    assert exports == {"model"}
    assert results.keys() == {("gauntlet", 2), ("gauntlet", 4), ("val", 4), ("drift", 4)}
    assert any("knowledge" in metric for metric in results["gauntlet", 4])


def test_every_sample_imports_with_no_values_and_cs336_has_its_parameters(real_data, imported):
    jobs = {path.name: read_job(imported(path)) for path in (real_data / "configs").iterdir()}
    job = jobs["cs336_training_config.json"]
    assert model_sizes(spec_of(job), load_tokenizer(spec_of(job))).parameters == 51_389_888


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("torchtune_lora_finetune_phi3", "alpaca_instruction_data"),
        ("torchtune_lora_finetune_dpo_phi3", "preference_flat_chosen_rejected"),
        ("torchtune_knowledge_distillation_qwen2", "alpaca_instruction_data"),
    ],
)
def test_torchtune_training_runs_to_its_export(name, data, real_data, imported, run_job, phi3, tmp_path):
    rows = json.loads((real_data / f"finetune/{data}.json").read_text())[:50]
    student, teacher = (tiny_model(tmp_path / str(seed), "qwen2", seed=seed) for seed in (0, 1))
    values = {"model_dir": phi3, "student_model_dir": student, "teacher_model_dir": teacher}
    job = imported(real_data / f"configs/{name}.yaml", train_path=save(tmp_path / "train.jsonl", rows), **values)
    assert finished(run_job(job))[0] == {"model", "adapter"}


@pytest.mark.slow
def test_torchtune_evaluation_and_quantization_run_alone_and_after_training(
    real_data, imported, run_job, phi3, tmp_path
):
    training, evaluation, quant = (
        real_data / f"configs/torchtune_{n}_phi3.yaml" for n in ("lora_finetune", "evaluation", "quant")
    )
    local = [
        f"evals.harness.tasks={harness_task(tmp_path, 'piqa_local', real_data / 'eval/piqa.jsonl', MULTIPLE_CHOICE)}"
    ]
    local.append("evals.harness.limit=4")
    assert ("harness", 0) in finished(run_job(imported(evaluation, model_output_dir=phi3), *local, dir=tmp_path / "e"))[
        1
    ]
    assert finished(run_job(imported(quant, model_output_dir=phi3), dir=tmp_path / "q"))[0] == {"w4a8"}
    data = save(tmp_path / "train.jsonl", [{"instruction": f"Say {n}", "output": str(n)} for n in range(16)])
    exports, results = finished(run_job(imported(training, evaluation, quant, model_dir=phi3, train_path=data), *local))
    assert exports == {"model", "adapter", "w4a8"} and ("harness", 1) in results


@pytest.mark.slow
def test_foundry_tasks_and_gauntlet_run_on_the_data_that_is_there(real_data, imported, run_job, tmp_path):
    files = [real_data / f"configs/foundry_{name}_v0.3.yaml" for name in ("tasks", "eval_gauntlet")]
    values = {"model": tiny_model(tmp_path / "model"), "data_root": real_data / "eval", "tasks": files[0]}
    for number, given in enumerate((files, files[:1], files[1:])):
        _, results = finished(run_job(imported(*given, **values), "evals.gauntlet.limit=4", dir=tmp_path / str(number)))
        assert "copa/0-shot/accuracy" in results["gauntlet", 0]


@pytest.mark.slow
def test_cs336_runs_to_its_export(real_data, imported, run_job):
    job = imported(real_data / "configs/cs336_training_config.json", train_path=real_data / "text/tinyshakespeare.txt")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 2, "vocab_size": 257}
    tiny = [f"model.architecture.{key}={value}" for key, value in sizes.items()]
    run = run_job(job, *tiny, "train.batch_size=2", "train.duration=16384tokens", "evals.val.limit=2", "budget.time=1h")
    exports, results = finished(run)
    assert (exports, len(results)) == ({"model"}, 16)


@pytest.mark.long
def test_every_sample_of_fine_tuning_data_trains_with_no_setting_but_columns(real_data, run_job, tmp_path):
    model = {"pretrained": str(tiny_model(tmp_path / "model"))}
    for path in (real_data / "finetune").iterdir():
        columns = {"prompt": "question", "completion": "answer"} if path.name.startswith("gsm8k") else {}
        job = {"model": model, "data": {"train": str(path), "columns": columns}, "train": {"duration": "1steps"}}
        assert finished(run_job(job, dir=tmp_path / path.name))[0] == {"model"}
