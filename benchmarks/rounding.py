"""How much of a short training's gain in loss each way of storing the weights keeps.

SmolLM2-135M-Instruct is trained in bf16 for 10 steps of 8 GSM8K rows, at the default rate for rewards. It learns either
the worked answers or only their final numbers. Each candidate's gain is the fall in stock transformers' loss on
held-out rows, from the starting model in the same arithmetic. It is given as a share of the gain of the trained weights
in fp32: peft's unmerged adapters, or the master weights. The ± is one standard error over the rows.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from measure import OUTLAST, data_folder, measure

MODEL, STEPS, BATCH_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, 8
EXPORTS = {
    "default": {},
    "fp16": {"dtype": "fp16"},
    "fp32": {"dtype": "fp32"},
    "adapter": {"format": "adapter"},
    "q8_0": {"format": "gguf"},
}


def conversations(answers: str) -> list[list[dict[str, str]]]:
    rows = map(json.loads, (data_folder() / "finetune/gsm8k_train_2000.jsonl").read_text().splitlines())
    return [
        [
            {"role": "user", "content": row["question"]},
            {
                "role": "assistant",
                "content": row["answer"].split("#### ")[-1] if answers == "number" else row["answer"],
            },
        ]
        for row in rows
    ]


def train(folder: Path, rows: list[Any], has_adapters: bool) -> Path:
    from outlast.training.objectives.grpo import Grpo

    (folder / "train.jsonl").write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in rows))
    rate = Grpo.defaults.lora_lr if has_adapters else Grpo.defaults.full_lr
    job = {
        "model": {"pretrained": MODEL, **({"lora": {}} if has_adapters else {})},
        "data": {"train": "train.jsonl", "validation": 0},
        "train": {"duration": f"{STEPS}steps", "batch_size": BATCH_SIZE, "precision": "bf16", "lr": rate},
        "drift": False,
        "exports": {},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    measure([*OUTLAST, "run", "job.yaml"], cwd=folder)
    return folder / "runs/job"


@torch.no_grad()
def losses(model: Any, tokenizer: Any, rows: list[Any]) -> torch.Tensor:
    """Each row's mean over its answer's tokens."""
    found = []
    for turns in rows:
        tokens = torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"][:-1])  # A newline follows the stop.
        count = len(tokens) - len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
        logits = model(input_ids=tokens[None, :-1], logits_to_keep=count, use_cache=False).logits[0]
        found.append(torch.nn.functional.cross_entropy(logits.float(), tokens[-count:]))
    return torch.stack(found)


def gains(run: Path, folder: Path, rows: list[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each candidate's, for each row. The trained weights' come first."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from outlast.api.models.run_models import model_at
    from outlast.exports.exporter import write_export
    from outlast.exports.formats import FORMATS
    from outlast.job.settings.evals import Export
    from outlast.models.loading.loader import load_model
    from outlast.runs.views.reader import open_reader
    from outlast.workers.run_inputs import export_source_of

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    load = partial(AutoModelForCausalLM.from_pretrained, use_kernels=False)

    def written(name: str, weights: Any) -> Path:
        target = Path(tempfile.mkdtemp(dir=folder))
        source = export_source_of(trained.job, None, weights, trained.metadata)
        write_export(source, Export.model_validate(EXPORTS[name]), name, target)
        return target

    def loss(model: Any) -> torch.Tensor:
        return losses(model, tokenizer, rows)

    def loss_of_q8_0(weights: Any) -> torch.Tensor:
        return loss(FORMATS["gguf"].load(spec, written("q8_0", weights), tokenizer, "fp32", "cpu"))

    with model_at(open_reader(str(run)), None) as trained:
        spec, weights = trained.job.model_spec, trained.weights
        default, exact = written("default", weights), written("fp32", weights)
        adapter = written("adapter", weights) if spec.lora else None
        in_fp32, in_bf16 = loss(load(MODEL, dtype=torch.float32)), loss(load(MODEL))
        whole = PeftModel.from_pretrained(load(MODEL, dtype=torch.float32), adapter) if adapter else load(exact)
        yield "The trained weights", in_fp32 - loss(whole)
        yield "The default export, as its card says", in_bf16 - loss(load(default))
        yield "bf16, stochastic (the default export)", in_fp32 - loss(load(default, dtype=torch.float32))
        yield "bf16, nearest", in_fp32 - loss(load(exact, dtype=torch.bfloat16).to(torch.float32))
        yield "fp16, nearest", in_fp32 - loss(load(exact, dtype=torch.float16).to(torch.float32))
        yield "fp16, stochastic", in_fp32 - loss(load(written("fp16", weights), dtype=torch.float32))
        yield "The checkpoint as evals load it", in_bf16 - loss(load_model(spec, tokenizer, weights, "bf16", "cpu"))
        if adapter:
            yield "peft's layers in bf16", in_bf16 - loss(PeftModel.from_pretrained(load(MODEL), adapter))
        yield "q8_0, against the starting model's q8_0", loss_of_q8_0(None) - loss_of_q8_0(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--training", choices=["lora", "full"], default="lora")
    parser.add_argument("--answers", choices=["number", "worked"], default="number")
    parser.add_argument("--rows", type=int, default=48, help="held out")
    parser.add_argument("--default-only", action="store_true", help="only the default export, as its card says")
    options = parser.parse_args()
    sys.modules["kernels"] = None  # Else peft's import of bitsandbytes asks the hub for code.
    rows = conversations(options.answers)
    with tempfile.TemporaryDirectory() as scratch:
        run = train(Path(scratch), rows[: STEPS * BATCH_SIZE], options.training == "lora")
        candidates = gains(run, Path(scratch), rows[-options.rows :])
        _, whole = next(candidates)
        print(f"| Gain of the trained weights | {whole.mean():.4f} |", flush=True)
        for name, gain in islice(candidates, 1 if options.default_only else None):
            share = gain.mean() / whole.mean()
            error = (gain - share * whole).std() / math.sqrt(len(gain)) / whole.mean()
            print(f"| {name} | {share:.1%} ± {error:.1%} |", flush=True)


if __name__ == "__main__":
    main()
