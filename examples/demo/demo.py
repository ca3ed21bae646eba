"""Fine-tune a small chat model on this folder's rows, and ask it one question before and after.

Arguments go on to `outlast run`, as in `python examples/demo/demo.py train.duration=10epochs`.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OUTLAST = [sys.executable, "-m", "outlast"]
JOB = Path(__file__).with_name("job.yaml")
RUN = "runs/demo"
# It is not among the training rows.
QUESTION = "What does outlast do?"


def outlast(*arguments: str | Path, capture: bool = False) -> str:
    done = subprocess.run([*OUTLAST, *arguments], capture_output=capture, text=True)
    if done.returncode:
        sys.exit(done.stderr or done.returncode)
    return done.stdout


def answer(*options: str) -> str:
    return outlast("chat", RUN, "--prompt", QUESTION, "--max-new-tokens", "40", *options, capture=True).strip()


def main() -> None:
    outlast("run", JOB, *sys.argv[1:], "--dir", RUN)
    print(f"\nQuestion: {QUESTION}", flush=True)
    # Side by side, since each spends most of its time on imports.
    with ThreadPoolExecutor() as pool:
        before, after = pool.submit(answer, "--step", "0"), pool.submit(answer)
    print(f"Before:   {before.result()}\nAfter:    {after.result()}")
    print(f"\nAsk it more with: outlast chat {RUN}")


if __name__ == "__main__":
    main()
