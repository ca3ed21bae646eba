"""New tokens a second, prefill included, of outlast, transformers, llama.cpp and vLLM's CPU build, in turn.

SmolLM2-135M-Instruct in fp32 answers GSM8K questions greedily, with at most 96 new tokens: 32 at once, then one. Each
round has new questions, and peers keep their prefix caches between rounds. llama.cpp keeps its usual cache in fp16.
Each contender is loaded and warmed up once, and is suspended while another runs. All run in a network namespace with no
route out. It needs `make tools .tools/vllm/installed`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import psutil
from generating_peers import MARK, NEW_TOKENS, TOOLS
from measure import Figures, alternate, data_folder, print_table
from training_jobs import MODEL, PEERS_ENVIRONMENT, THREADS, prepare

PROMPTS = 32
SEALED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "no_proxy": "*"}


class Contender:
    def __init__(self, name: str, model: Path, scratch: str) -> None:
        python = TOOLS / "vllm/bin/python" if name.startswith("vllm") else sys.executable
        argv = [*SEALED, python, Path(__file__).with_name("generating_peers.py"), name, model, scratch]
        environment = os.environ | THREADS | PEERS_ENVIRONMENT | QUIET
        self._process = psutil.Popen(argv, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def answer(self, prompts: list[list[int]], most: int = NEW_TOKENS) -> tuple[list[list[int]], float]:
        self.tell_all("resume")
        began = time.perf_counter()
        print(json.dumps([prompts, most]), file=self._process.stdin, flush=True)
        line = next(line for line in self._process.stdout if MARK in line)
        seconds = time.perf_counter() - began
        self.tell_all("suspend")
        return json.loads(line.partition(MARK)[2]), seconds

    def tell_all(self, what: str) -> None:
        for process in (*self._process.children(recursive=True), self._process):
            getattr(process, what)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    names = ["outlast", "transformers:32", "transformers:continuous", "llama.cpp", "vllm:compiled"]
    parser.add_argument(
        "--contenders", nargs="+", default=names, help="also transformers:16, and vllm without compiling"
    )
    options = parser.parse_args()
    prepare("fp32")
    from transformers import AutoTokenizer

    from outlast.models.hub.files import model_folder

    model, _ = model_folder(MODEL, weights=True, key="model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    lines = (data_folder() / "finetune/gsm8k_train_2000.jsonl").read_text().splitlines()
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    answers: dict[str, list[list[int]]] = {name: [] for name in options.contenders}

    def figures(name: str, contender: Contender, starts: count) -> Figures:
        start, speeds = next(starts), {}
        for asked in (prompts[start : start + PROMPTS], [prompts[start + PROMPTS]]):
            said, seconds = contender.answer(asked)
            speeds[f"{len(asked)} at once"] = sum(map(len, said)) / seconds
            answers[name] += said
        return speeds

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        runs = {}
        for name in options.contenders:
            stack.callback((contender := Contender(name, model, scratch)).tell_all, "kill")
            contender.answer(prompts[-4:], 4)
            runs[name] = partial(figures, name, contender, count(0, PROMPTS + 1))
        print_table("New tokens a second", alternate(runs, options.rounds))
    for name, said in answers.items():
        same = sum(map(list.__eq__, said, answers[options.contenders[0]]))
        print(f"{name}: {same} of {len(said)} answers are those of {options.contenders[0]}")


if __name__ == "__main__":
    main()
