"""One report on this machine's first GPU, in parts. A part that fails says why in the report, and the others go on.

  checks       the GPU tests, and a kill with an exact resume
  training     LoRA and full training, beside the peers
  qlora        LoRA over 4-bit weights, beside the peers
  grpo         whole steps of 8 prompts with 8 answers of 64 tokens, beside TRL
  generation   64 answers of 64 tokens to prompts of 128 to 256, beside transformers' `generate` in one batch
  determinism  training with and without `train.deterministic`

A command replaces only its own parts in the report, so each part can have a command, and the whole time, to itself.

It downloads nothing and installs nothing. Models are real configs with random weights, and rows are random bytes.
A step is 8 rows: windows of 2,048 tokens in full training, and for LoRA of rank 16 on every linear layer, 256 to 2,048
tokens of which the second half is learned. Every contender is a new process with the same rows and precision.

The peers are a transformers loop with compiled layers and loss, and TRL with Liger where both are installed. Each gets
the most rows in a pass that fit, and time spent compiling is not counted. MFU counts the matmuls with weights, against
the data sheet's dense rate, or for a GPU that is not listed here its measured one. Memory is what torch allocated.

For GRPO and generation, the tokens are the generated ones. What does not fit into the time is reported as not run.
"""

import argparse
import json
import os
import random
import signal
import string
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

BEGAN, ROOT = time.monotonic(), Path(__file__).absolute().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]

import torch  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from support.configs import CONFIGS  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402

import outlast  # noqa: E402
from outlast.devices.gpus import is_gpu_available, release_cached_gpu_memory  # noqa: E402
from outlast.devices.hardware import (  # noqa: E402
    available_memory,
    choose_precision,
    default_device,
    is_gpu,
    peak_flops,
    processor_name,
)
from outlast.models.chat.byte_level import bytes_tokenizer  # noqa: E402
from outlast.models.chat.tokenizer import default_template  # noqa: E402

DENSE_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}
TINY = CONFIGS["Qwen2.5-0.5B"] | {
    "hidden_size": 112,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "vocab_size": 512,
}
ROWS, WARM_UP, TIMED = 8, 5, 15
GENERATIONS, GRPO_WARM_UP, GRPO_TIMED = 8, 2, 4
SMALL, LARGE = "Qwen2.5-0.5B", "Llama-3.1-8B"
LORA = {"lora": {"rank": 16, "alpha": 32}}
# Random weights give answers that no real reward tells apart, and outlast would then skip the backward pass.
REWARD = """
import itertools

calls = itertools.count()

def alternating(prediction, row):
    return next(calls) % 2
"""
Figures = dict[str, float] | str
"""What was measured of one contender, or why nothing was."""
Result = tuple[str, str, Figures]
"""A workload, a contender, and its figures."""


class Bench:
    def __init__(self, folder: Path, seconds: float, is_tiny: bool) -> None:
        self.folder, self.deadline, self.is_tiny = folder, BEGAN + seconds, is_tiny
        self.device, self.length = default_device(), 128 if is_tiny else 2048
        self.new_tokens = 8 if is_tiny else 64
        # The peers have no loss scale.
        self.precision = choose_precision("auto", self.device).replace("fp16", "fp32")
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": first, "OUTLAST_TEST_GPUS": first}
        self.environment |= {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "OUTLAST_CACHE": str(folder / "cache"),
        }
        chance = random.Random(0)

        def text(length: int) -> str:
            return "".join(chance.choices(string.ascii_letters, k=length))

        count = ROWS * (WARM_UP + TIMED)
        (folder / "text.txt").write_text(text(self.length * (count + 1)))
        halves = (chance.randint(self.length // 16, self.length // 2 - 1) for _ in range(count))
        rows = ({"prompt": text(half), "completion": text(half)} for half in halves)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        prompts = ({"messages": [{"role": "user", "content": text(self.length // 16)}]} for _ in range(count))
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
        (folder / "reward.py").write_text(REWARD)

    def python(self, *arguments: object, watch: Callable[[], bool] = lambda: False) -> tuple[int | None, str]:
        """Run Python, and return its exit status and output. At the deadline or when `watch` says so, it is killed."""
        with tempfile.TemporaryFile("w+") as output:
            options = {"stdout": output, "stderr": output, "env": self.environment, "start_new_session": True}
            with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, **options) as process:
                while (status := process.poll()) is None and time.monotonic() < self.deadline and not watch():
                    time.sleep(0.1)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return status, output.read()

    def train(self, name: str, job: dict, watch: Callable[[dict], bool]) -> tuple[int | None, str]:
        def look() -> bool:
            with suppress(outlast.OutlastError):
                return watch(outlast.open(self.folder / name).status())
            return False

        (file := self.folder / f"{name}.json").write_text(json.dumps(job))
        return self.python("-m", "outlast", "run", file, "--dir", self.folder / name, watch=look)

    def job(self, model: dict, steps: int, **train: object) -> dict:
        rows = self.folder / ("rows.jsonl" if "lora" in model else "text.txt")
        return {
            "model": model | {"tokenizer": "bytes"},
            "data": {
                "train": str(rows),
                "seq_len": self.length,
                "validation": 0,
                "shuffle": False,
                "chat_template": "none",
            },
            "train": {
                "duration": f"{steps}steps",
                "batch_size": ROWS,
                "lr": 1e-5,
                "precision": self.precision,
                **train,
            },
            "drift": False,
            "exports": {},
        }

    def model(self, name: str) -> dict:
        """Return the settings of a model with that config and random weights, which are written at the first call."""
        if not (self.folder / name).exists():
            self.write_model(name)
            release_cached_gpu_memory()
        return {"pretrained": str(self.folder / name)}

    def write_model(self, name: str) -> None:
        config = AutoConfig.for_model(**TINY if self.is_tiny else CONFIGS[name], dtype="bfloat16", eos_token_id=256)
        with torch.device("meta"):
            shapes = {key: each.shape for key, each in AutoModelForCausalLM.from_config(config).named_parameters()}
        blank = {"dtype": torch.bfloat16, "device": self.device}
        drawn = (
            (key, torch.empty(shape, **blank).normal_(float("norm" in key), 0.02).cpu())
            for key, shape in shapes.items()
        )
        config.save_pretrained(self.folder / name)
        tokenizer = bytes_tokenizer()
        tokenizer.chat_template = default_template(tokenizer)
        tokenizer.save_pretrained(self.folder / name)
        save_file(dict(drawn), self.folder / name / "model.safetensors", {"format": "pt"})


def tests(bench: Bench, *selection: str) -> str:
    status, output = bench.python("-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", *selection)
    lines = output.strip().splitlines() or [""]
    failed = "".join(f"\n  - {line[:300]}" for line in lines if line.startswith(("FAILED", "ERROR")))
    return f"- `{' '.join(selection)}`: {'out of time' if status is None else lines[-1]}{failed}"


def kill_and_resume(bench: Bench) -> str:
    job = bench.job({"architecture": TINY | {"attention_dropout": 0.1}}, 60, deterministic=True, lr=1e-3)
    job["checkpoint"], killed = {"every": "5steps"}, []

    def strike(status: dict) -> bool:
        if status["checkpoints"] and not killed:
            killed.append(status["checkpoints"][-1]["step"])
            with suppress(ProcessLookupError):
                os.kill(status["attempts"][-1]["pids"][0], signal.SIGKILL)
        return False

    with ThreadPoolExecutor() as pool:
        ends = list(pool.map(bench.train, ("calm", "killed"), (job, job), (lambda _: False, strike)))
    if failed := [output for status, output in ends if status != 0]:
        return f"FAILED: {_last_words(failed[0])}"
    calm, resumed = (outlast.open(bench.folder / name) for name in ("calm", "killed"))
    ours, theirs = (run.checkpoint().load(keys=["model"])["model"] for run in (calm, resumed))
    losses = [[row["loss"] for row in run.metrics()] for run in (calm, resumed)]
    is_same = losses[0] == losses[1] and all(torch.equal(ours[name], theirs[name]) for name in ours)
    if len(attempts := resumed.status()["attempts"]) < 2:
        return "FAILED: the run ended before the kill"
    verdict = "The same losses and weights, bit for bit" if is_same else "FAILED: other losses or weights"
    return f"{verdict}, after a SIGKILL and a resume from step {attempts[1]['resumes']} of 60."


def ours(bench: Bench, name: str, job: dict) -> Figures:
    """Measure outlast on the job. The run is ended after the timed steps, before it would save."""
    steps = int(job["train"]["duration"].removesuffix("steps"))
    endless = job | {"train": job["train"] | {"duration": "100000steps"}}
    _, output = bench.train(name, endless, lambda status: status["latest"].get("step", 0) >= steps)
    with suppress(outlast.OutlastError, IndexError):
        run = outlast.open(bench.folder / name)
        facts, speed = run.status()["facts"], _speed(job, list(run.metrics()))
        flops = {} if "rewards" in job["train"] else {"flops": facts["flops_per_token"]}
        return {"speed": speed, "memory": facts["peak_memory"], **flops}
    return _last_words(output) if time.monotonic() < bench.deadline else "out of time"


def peer(bench: Bench, kind: str, name: str, job: dict, rows_to_try: tuple[int, ...]) -> Figures:
    """Measure a peer on the job, with the first of those numbers of rows in a pass that fits in memory."""
    (file := bench.folder / f"{name}-{kind}.json").write_text(json.dumps(job))
    for rows in rows_to_try:
        tuning = {
            "batch": f"{rows}flat" if kind == "trl" and "lora" in job["model"] else str(rows),
            "allocator": "stock",
            "compile": "layers" if kind == "loop" else "no",
            "liger": kind != "loop" and bool(find_spec("liger_kernel")),
        }
        status, output = bench.python(ROOT / "benchmarks/peer.py", kind, file, json.dumps(tuning))
        if status == 0:
            lines = [json.loads(line) for line in output.splitlines() if line.startswith('{"step')]
            return {"speed": _speed(job, lines), "memory": lines[-1].get("gpu_bytes", 0)}
        if status is None or "OutOfMemoryError" not in output:
            break
    return "out of time" if status is None else _last_words(output)


def _speed(job: dict, rows: list[dict]) -> float:
    """Return the tokens a second in the timed steps: those that were generated if the job has rewards."""
    if "rewards" in job["train"]:
        first, last = rows[GRPO_WARM_UP - 1], rows[GRPO_WARM_UP + GRPO_TIMED - 1]
        tokens = ROWS * GENERATIONS * sum(row["answer_tokens"] for row in rows[GRPO_WARM_UP:][:GRPO_TIMED])
    else:
        first, last = rows[WARM_UP - 1], rows[WARM_UP + TIMED - 1]
        tokens = last["tokens"] - first["tokens"]
    return tokens / (last["time"] - first["time"])


def _last_words(output: str) -> str:
    return (output.strip().splitlines() or ["no output"])[-1][:300].replace("|", "/")


def table(results: dict[str, dict[str, Figures]], peak: float) -> list[str]:
    lines = ["| Workload | Contender | Tokens/s | MFU | GB | outlast over it |", "|---|---|---|---|---|---|"]
    for workload, row in results.items():
        own = row["outlast"] if isinstance(row.get("outlast"), dict) else {}
        for contender, each in row.items():
            cells = [f"not run: {each}", "", "", ""]
            if isinstance(each, dict):
                mfu = f"{own['flops'] * each['speed'] / peak:.1%}" if "flops" in own else ""
                ratio = f"{own['speed'] / each['speed']:.2f}" if own else ""
                cells = [f"{each['speed']:,.0f}", mfu, f"{each['memory'] / 1e9:.1f}", ratio]
            lines.append(f"| {workload} | {contender} | {' | '.join(cells)} |")
    return [*lines, "", f"MFU is a share of {peak / 1e12:.4g} TFLOP/s."]


def checks(bench: Bench) -> list[str]:
    selections = [
        ("tests/kernels/test_forward.py", "tests/kernels/cuda", "tests/checkpoint/test_staging.py"),
        *(("tests/training/test_on_gpu.py", "-k", word) for word in ("tuned", "not tuned")),
    ]
    with ThreadPoolExecutor() as pool:
        tested = [pool.submit(tests, bench, *each) for each in selections]
        resumed = pool.submit(kill_and_resume, bench)
    return [*(each.result() for each in tested), "", f"A kill: {resumed.result()}"]


def beside_peers(bench: Bench, workloads: dict[tuple[str, str], dict]) -> Iterator[Result]:
    """Train with each kind of settings on each model: first outlast on all of them, then each peer."""
    contenders = {"outlast": None, "compiled loop": "loop"}
    contenders |= {"TRL with Liger": "trl"} if find_spec("trl") and find_spec("liger_kernel") else {}
    for label, contender in contenders.items():
        for (kind, name), settings in workloads.items():
            job, run = bench.job(bench.model(name) | settings, WARM_UP + TIMED), f"{kind}-{name}"
            # Trying more rows for a large model would only cost time.
            rows_to_try = (8, 4, 2, 1) if name == SMALL else (4, 2, 1)
            figures = peer(bench, contender, run, job, rows_to_try) if contender else ours(bench, run, job)
            yield f"{kind}, {name}", label, figures


def training(bench: Bench) -> Iterator[Result]:
    # Full training takes 18 bytes a weight, and a third as much again to work in.
    sizes = {LARGE: 8.0e9, "Llama-3.2-3B": 3.2e9, "Qwen2.5-1.5B": 1.5e9}
    largest = [name for name, size in sizes.items() if 24 * size < available_memory(bench.device)][:1]
    workloads = {("LoRA", SMALL): LORA, ("Full", SMALL): {}, ("LoRA", LARGE): LORA}
    return beside_peers(bench, workloads | {("Full", name): {} for name in largest})


def qlora(bench: Bench) -> Iterator[Result]:
    if not find_spec("bitsandbytes"):
        return iter([(f"QLoRA, {LARGE}", "outlast", "bitsandbytes is not installed")])
    return beside_peers(bench, {("QLoRA", LARGE): LORA | {"quantize": "nf4"}})


def grpo(bench: Bench) -> Iterator[Result]:
    rollouts = {"generations": GENERATIONS, "max_new_tokens": bench.new_tokens}
    rewards = [{"function": f"{bench.folder / 'reward.py'}:alternating"}]
    job = bench.job(LORA, GRPO_WARM_UP + GRPO_TIMED, rewards=rewards, **rollouts)
    job["model"] = bench.model(SMALL) | LORA
    job["data"] = {"train": str(bench.folder / "prompts.jsonl"), "seq_len": 512, "validation": 0, "shuffle": False}
    workload = f"GRPO with LoRA, {SMALL}"
    yield workload, "outlast", ours(bench, "GRPO", job)
    yield workload, "TRL", peer(bench, "grpo", "GRPO", job, (64, 16, 4)) if find_spec("trl") else "not installed"


def generation(bench: Bench) -> Iterator[Result]:
    # Nothing is trained, so the peer too can have fp16.
    sizes = (choose_precision("auto", bench.device), ROWS * GENERATIONS, bench.new_tokens)
    for contender in ("outlast", "transformers"):
        script = ROOT / "benchmarks/gpu_generating.py"
        status, output = bench.python(script, contender, bench.model(SMALL)["pretrained"], *sizes)
        if status != 0:
            yield SMALL, contender, "out of time" if status is None else _last_words(output)
            continue
        for sampling, figures in json.loads(output[output.rindex('{"greedy"') :].partition("\n")[0]).items():
            yield f"{SMALL}, {sampling}", contender, figures


def determinism(bench: Bench) -> Iterator[Result]:
    for kind, settings in {"LoRA": LORA, "Full": {}}.items():
        for label, is_on in {"outlast": True, "outlast, not deterministic": False}.items():
            job = bench.job(bench.model(SMALL) | settings, WARM_UP + TIMED, deterministic=is_on)
            yield f"{kind}, {SMALL}", label, ours(bench, f"{kind}-deterministic-{is_on}", job)


MEASUREMENTS = {each.__name__: each for each in (training, qlora, grpo, generation, determinism)}
PARTS = ["checks", *MEASUREMENTS]


class Report:
    """The report's file. It keeps the parts that earlier commands wrote under the same heading."""

    def __init__(self, file: Path, heading: str) -> None:
        self.file, self.heading = file, heading
        old_heading, *sections = (file.read_text() if file.exists() else "").split("\n## ")
        self.sections = dict(each.split("\n", 1) for each in sections) if old_heading == heading else {}

    def write(self, part: str, lines: list[str]) -> None:
        self.sections[part] = "\n".join(["", *lines, ""])
        in_order = (f"{name}\n{self.sections[name]}" for name in PARTS if name in self.sections)
        self.file.write_text("\n## ".join([self.heading, *in_order]))


def run_part(bench: Bench, part: str, report: Report, peak: float) -> bool:
    """Run one part, and keep the report up to date with it. Return whether all of outlast's own runs worked."""
    began, lines = time.monotonic(), []
    results: dict[str, dict[str, Figures]] = {}
    try:
        if part == "checks":
            lines = checks(bench)
        else:
            for workload, contender, figures in MEASUREMENTS[part](bench):
                results.setdefault(workload, {})[contender] = figures
                lines = table(results, peak)
                report.write(part, lines)
    except Exception:
        traceback.print_exc()
        lines += ["", f"FAILED: {_last_words(traceback.format_exc())}"]
    report.write(part, [*lines, "", f"It took {time.monotonic() - began:.0f} s."])
    print(f"## {part}\n{report.sections[part]}")
    has_failed = any(word in line for line in lines for word in ("FAILED", "ERROR", "`: out of time"))
    return not has_failed and not any(isinstance(row.get("outlast"), str) for row in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, checks and training")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=7.5, help="for all the parts of this command together")
    parser.add_argument("--tiny", action="store_true", help="tiny models on any device, to try this script itself")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}. Choose from {', '.join(PARTS)}.")
    if not (options.tiny or is_gpu_available()):
        sys.exit(f"torch {torch.__version__} finds no GPU. `nvidia-smi` and `outlast check` say why.")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), 60 * options.minutes, options.tiny)
        device = processor_name(bench.device) if is_gpu(bench.device) else "a CPU"
        listed = [rate * 1e12 for name, rate in DENSE_TFLOPS.items() if name in device and bench.precision == "bf16"]
        peak = listed[0] if listed else peak_flops(bench.device, bench.precision)
        caveat = ", with tiny stand-ins for the models" if options.tiny else ""
        heading = (
            f"# outlast {outlast.__version__} on {device}{caveat}\n\ntorch {torch.__version__}, {bench.precision}."
        )
        report = Report(options.out, f"{heading} The goal is 1.5x the best peer, and 45% MFU in full training.\n")
        worked = [run_part(bench, part, report, peak) for part in options.parts or ["checks", "training"]]
    sys.exit(0 if all(worked) else f"Not all of it worked. {options.out} says what did not.")


if __name__ == "__main__":
    main()
