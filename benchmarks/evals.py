"""How fast evals score, what they cost the trainer, and the memory that writing an export takes.

scoring   SmolLM2-135M-Instruct on the first rows of PIQA, 5-shot. Ours is the `icl` eval. The peer is
          lm-evaluation-harness's own HFLM.loglikelihood, at several batch sizes, on the same prompt texts and the same
          model object, so at the same precision. Both times include tokenizing, and neither includes loading. PIQA has
          two choices, the fewest that a task can have, so a shared context saves the least here.
blocking  A LoRA run of the same model on one thread, with a validation loss and a COPA eval that have a core of their
          own. The figure is the time that the trainer waited (for saves, and for evals to catch up) as a share of
          its time from the first step to the last, from `outlast status --json`.
export    The growth of a process's peak resident memory while it writes each format, over the size of the model's file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import OUTLAST, alternate, data_folder, measure, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def scoring(options):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from outlast.devices.hardware import choose_precision
    from outlast.evals import icl_rows
    from outlast.evals.icl import prepare_task
    from outlast.job.loader import read_job
    from outlast.job.resolved import ModelJob
    from outlast.kernels.backends import backend_for_job
    from outlast.models.chat.tokenizer import load_tokenizer
    from outlast.models.loading.loader import load_trained

    settings = {"type": "icl", "dataset_uri": str(data_folder() / "eval/piqa.jsonl"), "num_fewshot": 5}
    settings |= {"icl_task_type": "multiple_choice", "continuation_delimiter": "\nAnswer: "}
    job = read_job({"model": {"pretrained": MODEL}, "train": {"kernels": options.kernels}, "evals": {"piqa": settings}})
    start = ModelJob.of(job).model_spec
    spec, tokenizer, precision = job.evals["piqa"], load_tokenizer(start), choose_precision(options.precision, "cpu")
    model = load_trained(start, tokenizer, None, precision, "cpu")
    kernels = backend_for_job(model.config, start).backend.name
    task = prepare_task(spec, options.rows, tokenizer, model.config, "evals.piqa")
    requests = []
    for row, picks in zip(task.scored_rows, icl_rows.fewshot_indices(len(task.rows), 5, 1234), strict=False):
        before = icl_rows.fewshot_preamble(spec, [task.rows[index] for index in picks])
        prompt = before + icl_rows.question_texts(spec, row, before)[0]
        requests += [Instance("loglikelihood", row, (prompt, f" {choice.lstrip()}"), 0) for choice in row["choices"]]
    log_probs = {}

    def ours():
        lengths = [len(tokens) for row in task.continuations for tokens in row]
        losses = [loss for row in task.score(model, kernels).rows for loss in row["losses"]]
        log_probs["ours"] = [-loss * length for loss, length in zip(losses, lengths, strict=True)]

    def theirs(harness):
        log_probs["theirs"] = [value for value, _ in harness.loglikelihood(requests, disable_tqdm=True)]

    def timed(work):
        start, cpu = time.perf_counter(), time.process_time()
        work()
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu
        return {"rows/s": options.rows / seconds, "rows/CPU s": options.rows / cpu_seconds}

    contenders = {"outlast": partial(timed, ours)}
    for size in options.batch_sizes:
        harness = HFLM(model, tokenizer=tokenizer, batch_size=size)
        contenders[f"harness, batch {size}"] = partial(timed, partial(theirs, harness))
    harness.loglikelihood(requests[:1], disable_tqdm=True)  # so that nobody pays for reading the weights
    print_table(f"PIQA, 5-shot, {options.rows} rows, {precision}, {kernels}", alternate(contenders, options.rounds))
    gap = max(abs(a / b - 1) for a, b in zip(log_probs["ours"], log_probs["theirs"], strict=True))
    print(f"\nThe largest relative difference between the two's log-probabilities: {gap:.2g}")


def blocking(options):
    every = {"every": f"{options.every}steps", "compute": {"cpus": 1}}
    copa = {"type": "icl", "dataset_uri": str(data_folder() / "eval/copa.jsonl"), "icl_task_type": "multiple_choice"}
    rows = {"train": str(data_folder() / "finetune/gsm8k_train_2000.jsonl"), "validation": 0.004}
    job = {
        "model": {"pretrained": MODEL, "lora": {"rank": 8}},
        "data": rows | {"columns": {"prompt": "question", "completion": "answer"}},
        "train": {"duration": f"{options.steps}steps", "batch_size": 4},
        "evals": {"val": every, "copa": copa | every | {"limit": 30}},
        "drift": False,
        "exports": {},
    }

    def run():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "job.json").write_text(json.dumps(job))
            measure([*OUTLAST, "run", "job.json", "--dir", "run"], {"OMP_NUM_THREADS": "1"}, Path(folder), interval=2)
            status = json.loads(measure([*OUTLAST, "status", "run", "--json"], cwd=Path(folder)).output)
        stepping, blocked = status["time"]["training"], status["time"]["blocked"]
        scored = sum(each["state"] == "completed" for each in status["evals"])
        share = 100 * blocked / (stepping + blocked)
        return {"training s": stepping, "blocked s": blocked, "blocked %": share, "evals scored": scored}

    print_table(f"{options.steps} steps, evals every {options.every}", alternate({"outlast": run}, 1))


WRITER = """
import re, sys, tempfile
from pathlib import Path
import compressed_tensors.compressors
from outlast.exports.exporter import write_export
from outlast.exports.source import ExportSource
from outlast.job.resolved import ModelJob
from outlast.job.loader import read_job
from outlast.models.hub.files import model_folder
from outlast.models.chat.tokenizer import load_tokenizer

def resident(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

name, *formats = sys.argv[1:]
job = read_job({"model": {"pretrained": name}, "exports": {each: {"format": each} for each in formats}})
size = (model_folder(name, weights=True, key="model")[0] / "model.safetensors").stat().st_size
spec = ModelJob.of(job).model_spec
ExportSource(spec, load_tokenizer(spec)).skeleton  # finishes the imports
before = resident("VmRSS")
for each in formats:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    with tempfile.TemporaryDirectory() as folder:
        write_export(ExportSource(spec, load_tokenizer(spec)), job.exports[each], each, Path(folder))
    print(f"| {each} | {(resident('VmHWM') - before) / size:.2f} |")
"""


def export(options):
    print("\n| Export | Peak memory added, in copies of the model |\n|---|---|", flush=True)
    subprocess.run([sys.executable, "-c", WRITER, MODEL, "hf", "int8", "int4", "fp8", "w4a8"], check=True)


def main():
    parts = {part.__name__: part for part in (blocking, export, scoring)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4], help="the harness's")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--kernels", choices=["auto", "plain"], default="auto", help="ours")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--every", type=int, default=8)
    options = parser.parse_args()
    for name, part in parts.items():
        if options.only in (None, name):
            part(options)


if __name__ == "__main__":
    main()
