import json
from pathlib import Path

import pytest
from support.runs import outlast

from outlast.errors import InputError
from outlast.job.importers.convert import convert
from outlast.job.loader import read_job

FOUNDRY = Path(__file__).with_name("foundry_finetune.yaml")
TORCHTUNE = """
model:
  _component_: torchtune.models.llama3.qlora_llama3_8b
  lora_attn_modules: [q_proj, output_proj]
  apply_lora_to_mlp: True
  lora_rank: {{ rank }}
  use_dora: True
root: /models
checkpointer:
  checkpoint_dir: ${root}/{{model}}
dataset:
  _component_: torchtune.datasets.chat_dataset
  source: org/chats
  conversation_column: dialogue
  split: train[:10%]
  train_on_input: True
batch_size: 2
gradient_accumulation_steps: 3
optimizer: {_component_: torch.optim.AdamW, lr: 2e-5}
"""


@pytest.fixture
def imported(tmp_path):
    def imported(*configs, **values):
        paths = [config if isinstance(config, Path) else tmp_path / f"{n}.yaml" for n, config in enumerate(configs)]
        for path, config in zip(paths, configs, strict=True):
            if isinstance(config, str):
                path.write_text(config)
        text, _ = convert(paths, values)
        (tmp_path / "job.yaml").write_text(text)
        return read_job(tmp_path / "job.yaml"), text

    return imported


def test_torchtune_settings_carry_over_with_pytorchs_defaults(imported):
    job, text = imported(TORCHTUNE, rank="4", model="base")
    assert (job.model.pretrained, job.model.quantize) == ("/models/base", "nf4")
    assert (job.model.lora.rank, job.model.lora.dora) == (4, True)
    assert job.model.lora.targets == ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    assert (job.data.train[0].path, job.data.columns) == ("org/chats:train[:10%]", {"messages": "dialogue"})
    train = job.train
    assert (train.batch_size, train.lr, train.betas, train.clip_norm) == (6, 2e-5, (0.9, 0.999), 0)
    assert (train.schedule, train.warmup.amount) == ("constant", 0)
    assert "#   dataset.train_on_input: true  (only replies are learned)" in text


def test_lora_targets_are_mapped_onto_fused_layers(imported):
    job, text = imported(TORCHTUNE.replace("llama3.qlora_llama3_8b", "phi3.lora_phi3_mini"), rank="4")
    assert job.model.lora.targets == ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    assert "q_proj, k_proj, v_proj are one layer" in text


def test_foundry_settings_carry_over(imported):
    job, text = imported(FOUNDRY, BASE_MODEL="org/base")
    assert (job.name, job.seed, job.model.pretrained, job.data.seq_len) == ("tickets", 17, "org/base", 256)
    train, gauntlet = job.train, job.evals["gauntlet"]
    times = [train.duration, train.warmup, job.evals["val"].every, job.checkpoint.every, gauntlet.every]
    assert list(map(str, times)) == ["4steps", "25%", "30000tokens", "1000steps", "2steps"]
    assert (train.weight_decay, train.clip_norm, train.schedule, train.final_lr_ratio) == (0.01, 0.5, "linear", 0.1)
    assert (gauntlet.tasks, gauntlet.compute.gpus) == (str(FOUNDRY), 1)
    listed = [line.split()[1] for line in text.partition("Not carried over")[2].splitlines()[1:]]
    assert listed == [
        "model.use_flash_attention_2:",
        "train_loader.num_workers:",
        "device_train_microbatch_size:",
        "save_folder:",
        "callbacks.speed_monitor.window_size:",
        "callbacks.async_eval.compute.cluster:",
    ]


def test_tasks_without_a_gauntlet_become_evals_of_their_own(imported):
    job, _ = imported(FOUNDRY.read_text().partition("eval_gauntlet:")[0])
    task = job.evals["colours"]
    assert (task.type, task.num_fewshot, task.continuation_delimiter) == ("icl", [0, 1], "\nAnswer: ")


def test_what_is_not_known_is_listed_and_stays_text(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME_DIR", "from-the-environment")
    ran = tmp_path / "ran"
    extra = {"new\nseed": "x\nseed: 5\u2028seed: 6", "hf_token": "hf_abc", "home": "${oc.env:HOME_DIR}"}
    extra |= {"hook": {"_component_": "os.mkdir", "path": str(ran)}}
    config = TORCHTUNE + "".join(f"{json.dumps(key)}: {json.dumps(value)}\n" for key, value in extra.items())
    job, text = imported(config, rank="4", model="a: b #c\n'{{rank}}")
    assert (job.seed, job.model.pretrained) == (0, "/models/a: b #c\n'{{rank}}")
    assert '#   hook._component_: "os.mkdir"' in text and "#   hf_token: (hidden)" in text
    assert "from-the-environment" not in text and not ran.exists()
    assert (tmp_path / "0.yaml").read_text() == config


BOMB = "l0: xxxxxxxx\n" + "".join(f"l{n + 1}: {f'${{l{n}}}' * 9}\n" for n in range(30))
BACKSLASHES = "l0: \\\n" + "".join(f"l{n + 1}: ['x${{l{n}}}']\n" for n in range(35))


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([TORCHTUNE], r"0\.yaml:6: model\.lora_rank needs a value\. Add --set rank=VALUE"),
        ([TORCHTUNE.replace("{{ rank }}", "many")], r":6: model\.lora_rank must be a whole number"),
        ([TORCHTUNE.replace("{{ rank }}", "0")], r"as imported: model\.lora\.rank"),
        ([TORCHTUNE + "a: ${b}\nb: ${a}"], r":20: a refers to itself"),
        ([TORCHTUNE + BOMB], "grows past the limit"),
        ([TORCHTUNE + BACKSLASHES], "grows past the limit"),
        ([TORCHTUNE + f"a: [{'1,' * 500}]\n? {'k' * 20_000}\n: ${{a}}"], "grows past the limit"),
        ([TORCHTUNE + f"a:\n  ? {'k' * 20_000}\n  : 1\nb: [" + "'${a}'," * 500 + "]"], "grows past the limit"),
        ([TORCHTUNE + "a: !!python/object/apply:os.getcwd []"], r":20: .*python/object"),
        ([FOUNDRY.read_text().replace("4ba", "4 batches")], "max_duration is '4 batches'"),
        ([FOUNDRY, TORCHTUNE], "both train"),
        (["model: {pretrained: x}"], "not a file that can be imported"),
        (["- a"], "a mapping of settings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(configs, message, imported):
    with pytest.raises(InputError, match=message):
        imported(*configs)


def test_the_command_prints_the_job_and_warns_on_stderr():
    done = outlast("import", FOUNDRY, "--set", "BASE_MODLE=x")
    assert done.returncode == 0 and "pretrained: '{{BASE_MODEL}}'" in done.stdout
    assert "--set BASE_MODLE: the files have no such" in done.stderr and "--set BASE_MODEL=..." in done.stderr
