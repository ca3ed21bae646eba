"""A run under a seeded storm of faults, on disk and on S3, against an undisturbed one.

The job is the built-in loop on a tiny model with dropout, shuffling and packing, scored every 100 steps. Faults come at
random moments, set-up included: kills of ranks, workers and the supervisor, stop signals, pauses, a rank that exits
with 0, storage errors, a full disk and a slow save that outlast the hang timeout, a power cut, a journal that loses its
last entries, an edit to an eval's file, and damage to the newest checkpoint and to the token cache. The seed fixes
their kinds and gaps; where they land also depends on the machine.

A cut journal may be refused, if the message names the first missing entry; the entries are then put back. Exits 1
unless weights, metrics and evals match bit for bit, nothing was taken for a hang or for a lack of memory, no time has
dropped from the budget's count, and no process or temporary file is left.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from measure import data_folder

import outlast

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))
from storm import HANG_SECONDS, ODDS, Storm  # noqa: E402
from support import s3  # noqa: E402


def job(steps: int, ranks: int, eval_file: Path) -> dict:
    width = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    return {
        "model": {"architecture": {"model_type": "llama", "num_hidden_layers": 2, "attention_dropout": 0.1, **width}},
        "data": {"train": str(data_folder() / "finetune/alpaca_instruction_data.json"), "seq_len": 192},
        "train": {"duration": f"{steps}steps", "batch_size": 4, "lr": 3e-3},
        "checkpoint": {"every": "10steps", "keep_last": 4},
        "evals": {"val": {"every": "100steps"}, "own": {"type": "loss", "data": str(eval_file), "every": "100steps"}},
        "compute": {"ranks": ranks, "threads": 1, "max_failures": 1000, "hang_timeout": f"{HANG_SECONDS}s"},
    }


def outcome(url: str) -> dict:
    run = outlast.open(url)
    status = run.status()
    state = run.checkpoint().load(keys=["model"])["model"]
    return {
        "weights": {name: tensor.numpy().tobytes() for name, tensor in state.items()},
        "steps": [{name: value for name, value in row.items() if name != "time"} for row in run.metrics()],
        "evals": sorted((each["name"], each["step"], each["state"], str(each["metrics"])) for each in status["evals"]),
        "exports": [(export["step"], export["metrics"]) for export in status["exports"]],
    }


def weather(storm: Storm, count: int, expected: dict) -> bool:
    began, struck = time.monotonic(), Counter[str]()
    kinds = [*ODDS, *storm.chance.choices(list(ODDS), list(ODDS.values()), k=max(0, count - len(ODDS)))]
    plan = [(kind, storm.chance.uniform(0, 1.5)) for kind in storm.chance.sample(kinds, count)]
    for number, (kind, gap) in enumerate(plan):
        # Where steps are quick, gaps are cut short so that the faults fit in the run.
        with suppress(outlast.OutlastError):
            is_behind = outlast.open(storm.url).status()["step"] > 0.7 * len(expected["steps"]) * number / count
            time.sleep(0 if is_behind else gap)
        while not storm.is_over():
            with suppress(outlast.OutlastError, psutil.Error, ProcessLookupError, IndexError):
                if storm.strike(kind):
                    struck[kind] += 1
                    break
            time.sleep(0.1)
    while not storm.is_over():
        time.sleep(0.2)
    left = [process for process in psutil.wait_procs(storm.everyone, timeout=5)[1] if process.status() != "zombie"]
    found, status = outcome(storm.url), outlast.open(storm.url).status()
    same = {name: found[name] == expected[name] for name in expected}
    print(
        f"\n{'S3' if storm.proxy else 'disk'}: {struck.total()} of {count} faults in {time.monotonic() - began:.0f} s"
    )
    print(f"  {dict(struck)}")
    print(f"  {len(status['attempts'])} attempts, {len(status['damaged'])} set aside, {len(left)} processes left")
    mistaken = [each["message"] for each in status["attempts"] if each["cause"] in ("hung", "out_of_memory")]
    files = [path.name for path in (storm.folder / "tmp").glob("outlast-*") if any(path.glob("*/*"))]
    print(f"  {storm.refusals} cut journals refused; mistaken: {mistaken + storm.wrongs}; temporary files: {files}")
    print(
        f"  {len(found['steps'])} steps and {len(found['evals'])} evals; equal to the undisturbed run: {same}",
        flush=True,
    )
    for each in sorted({*found["evals"]} ^ {*expected["evals"]}):
        print(f"  {'only found' if each in found['evals'] else 'only expected'}: {each}", flush=True)
    return all(same.values()) and not (left or mistaken or storm.wrongs or files) and struck.total() == count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--steps", type=int, default=6000, help="enough that the run outlasts the faults")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stores", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--keep", type=Path, help="an empty folder to work in, which is left for inspection")
    options, passed = parser.parse_args(), True
    with ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "tmp").mkdir()
        os.environ.update(OUTLAST_CACHE=str(folder / "cache"), TMPDIR=str(folder / "tmp"))
        rows = ({"prompt": f"What is {number} + 1?", "completion": str(number + 1)} for number in range(20))
        (folder / "eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "job.json").write_text(json.dumps(job(options.steps, options.ranks, folder / "eval.jsonl")))
        expected = outcome(
            outlast.run(
                folder / "job.json", ["checkpoint.every=1h"], dir=folder / "calm", display=outlast.Display()
            ).path
        )
        for store in options.stores:
            url, proxy = str(folder / "stormy"), None
            if store == "s3":
                (folder / "s3").mkdir()
                port = stack.enter_context(s3.seaweedfs(folder / "s3"))
                os.environ.update(
                    s3.KEYS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_EC2_METADATA_DISABLED="true"
                )
                url, proxy = "s3://runs/stormy", s3.Proxy(port)
            storm = Storm(folder, url, options.seed, proxy)
            stack.callback(lambda storm=storm: storm.supervisor.kill())
            passed &= weather(storm, options.faults, expected)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
