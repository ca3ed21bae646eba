"""The training workloads as job files, and running one with outlast or with a peer."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from measure import OUTLAST, Measured, data_folder, measure
from tuning import PeerSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = ["fine-tuning", "pretraining", "experts"]
THREADS = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))}
PEERS_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto", help="for every contender")
    return parser


def prepare(precision: str, gpu: bool = False) -> str:
    """Downloads the model and builds the kernels, which a machine does once, and resolves `precision`."""
    code = f"""
from outlast.devices import hardware
from outlast.models.hub import files as hub
from outlast.kernels.cpu import native
hub.model_folder({MODEL!r}, weights=True, key="model")
precision = hardware.choose_precision({precision!r}, {"cuda" if gpu else "cpu"!r})
native.library(hardware.DTYPES[precision])
print(precision)
"""
    return measure([sys.executable, "-c", code]).output.split()[-1]


def fine_tuning(folder: Path, precision: str, steps: int, batch_size: int = 8, held_out: int = 0) -> dict:
    """LoRA of rank 8 on every linear layer, on GSM8K. With `held_out` rows: validation, checkpoints and an export."""
    lines = (data_folder() / "finetune/gsm8k_train_2000.jsonl").read_text().splitlines()
    assert steps * batch_size + held_out <= len(lines), "not enough rows for one pass"
    folder = Path(tempfile.mkdtemp(dir=folder))
    for name, chosen in (("train", lines[: steps * batch_size]), ("validation", lines[len(lines) - held_out :])):
        with (folder / f"{name}.jsonl").open("w") as file:
            for row in map(json.loads, chosen):
                turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
                print(json.dumps({"messages": turns}), file=file)
    job = _job(
        {"pretrained": MODEL, "lora": {"rank": 8, "alpha": 16}}, folder / "train.jsonl", precision, steps, batch_size
    )
    if held_out:
        job["data"]["validation"], job["exports"] = str(folder / "validation.jsonl"), {"model": {"format": "hf"}}
    return job


def experts(folder: Path, precision: str, steps: int, batch_size: int = 8) -> dict:
    """The fine-tuning job on a Qwen3-MoE of 300M random weights, with 4 of 32 experts a token, which are adapted."""
    sizes = {"hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 4}
    sizes |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 448, "tie_word_embeddings": True}
    code = f"""
from transformers import AutoTokenizer, Qwen3MoeConfig, Qwen3MoeForCausalLM, set_seed
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained({MODEL!r})
config = Qwen3MoeConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **{sizes!r})
for each in (tokenizer, Qwen3MoeForCausalLM(config).bfloat16()):
    each.save_pretrained({str(model := folder / "mixture")!r})
"""
    if not model.exists():
        measure([sys.executable, "-c", code])
    job = fine_tuning(folder, precision, steps, batch_size)
    return job | {"model": job["model"] | {"pretrained": str(model)}}


def pretraining(precision: str, steps: int, batch_size: int = 4) -> dict:
    """The 51M Qwen3 of the CS336 config, with its vocabulary of 32,000, on windows of 512 bytes."""
    sizes = json.loads((data_folder() / "configs/cs336_training_config.json").read_text())["architecture_config"]
    del sizes["dtype"]
    model = {"architecture": {"model_type": "qwen3", **sizes}, "tokenizer": "bytes"}
    job = _job(model, data_folder() / "text/tinyshakespeare.txt", precision, steps, batch_size)
    return job | {"train": job["train"] | {"optimizer": "adamw"}}


def add_workloads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=WORKLOADS[:2])


def workload(name: str, folder: Path, precision: str, steps: int, **sizes: int) -> dict:
    jobs = partial(fine_tuning, folder), pretraining, partial(experts, folder)
    return jobs[WORKLOADS.index(name)](precision, steps, **sizes)


def _job(model: dict, rows: Path, precision: str, steps: int, batch_size: int) -> dict:
    return {
        "model": model,
        "data": {"train": str(rows), "validation": 0, "seq_len": 512, "shuffle": False},
        "train": {"duration": f"{steps}steps", "batch_size": batch_size, "lr": 3e-4, "precision": precision},
        "drift": False,  # No peer does that work.
        "exports": {},
        "compute": {"ranks": 1},
    }


def run(
    contender: str, job: dict, peer_settings: PeerSettings | None = None, gpu: bool = False
) -> tuple[Measured, list[dict], dict]:
    """Run `outlast`, or a peer with its settings, in a new folder. Return its measurements, metrics and status."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    env = THREADS | {"CUDA_VISIBLE_DEVICES": first_gpu if gpu else ""}
    with tempfile.TemporaryDirectory() as scratch:
        file, folder = Path(scratch) / "job.json", Path(scratch) / "run"
        file.write_text(json.dumps(job))
        if peer_settings:
            env |= PEERS_ENVIRONMENT | ({"GOMP_SPINCOUNT": "3000"} if peer_settings["spin"] == "short" else {})
            command = [sys.executable, Path(__file__).with_name("peer.py"), contender, file, json.dumps(peer_settings)]
            measured = measure(command, env, interval=0.5)
            # The other processes are the compiler's.
            measured.peak = max(measured.peaks.values())
            return measured, [json.loads(line) for line in measured.output.splitlines() if line.startswith('{"')], {}
        measured = measure([*OUTLAST, "run", file, "--dir", folder], env, interval=0.5)
        metrics, status = (
            subprocess.check_output([*OUTLAST, name, folder, "--json"]) for name in ("metrics", "status")
        )
        return measured, [json.loads(line) for line in metrics.splitlines()], json.loads(status)
