"""`outlast host` against vLLM's and llama.cpp's servers, with 32 clients that arrive at random.

SmolLM2-135M-Instruct in fp32 streams greedy answers of at most 96 tokens to GSM8K questions. Each client asks twice,
each time after a random wait with a mean of 2 s. A round has new questions, and the same questions and waits for all
servers. llama.cpp keeps its usual cache in fp16. Each server is suspended while another runs. All of this runs in a
network namespace with no route out. It needs `make tools .tools/vllm/installed`.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import aiohttp
import numpy as np
from hosting_servers import Server, questions, seal_this_process, starting_run
from measure import Figures, alternate, print_table

CLIENTS = 32
REQUESTS_OF_A_CLIENT = 2
MEAN_WAIT_SECONDS = 2
NEW_TOKENS = 96


async def ask(session: aiohttp.ClientSession, question: str) -> tuple[float, int]:
    """Return the seconds until the first text, and the tokens of the answer."""
    body = {"model": "start", "messages": [{"role": "user", "content": question}], "max_tokens": NEW_TOKENS}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    first_text = None
    async with session.post("chat/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line[5:])
            if first_text is None and chunk["choices"] and chunk["choices"][0]["delta"].get("content"):
                first_text = time.perf_counter() - began
    return first_text, chunk["usage"]["completion_tokens"]


async def one_round(server: Server, asked: list[str], seed: int) -> Figures:
    generator = random.Random(seed)
    waits = {question: generator.expovariate(1 / MEAN_WAIT_SECONDS) for question in asked}
    results = []

    async def client(own_questions: list[str]) -> None:
        for question in own_questions:
            await asyncio.sleep(waits[question])
            results.append(await ask(session, question))

    async with server.session() as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(asked[index::CLIENTS]) for index in range(CLIENTS)))
        seconds = time.perf_counter() - began
    first_texts, tokens = zip(*results, strict=True)
    median, slow = np.percentile(first_texts, [50, 95])
    return {"tokens/s": sum(tokens) / seconds, "first token, median s": median, "first token, 95th percentile s": slow}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    names = ["outlast", "vllm", "llama.cpp"]
    parser.add_argument("--contenders", nargs="+", default=names, help="with any options, as in 'llama.cpp -fa off'")
    options = parser.parse_args()
    seal_this_process()
    asked = questions()
    size = CLIENTS * REQUESTS_OF_A_CLIENT

    def figures(server: Server, numbers: count) -> Figures:
        number = next(numbers)
        with server.running():
            return asyncio.run(one_round(server, asked[number * size :][:size], number))

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        run = starting_run(Path(scratch))
        rounds = {}
        for name in options.contenders:
            server = stack.enter_context(Server(name, run))
            with server.running():
                asyncio.run(one_round(server, asked[-2:], seed=1))
            rounds[name] = partial(figures, server, count())
        print_table("32 clients", alternate(rounds, options.rounds))


if __name__ == "__main__":
    main()
