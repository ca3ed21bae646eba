"""`outlast host` under 200 clients, a third of whom hang up or send bad requests.

The others ask GSM8K questions, whole or streamed, and each answer must be the one that `predict` gave beforehand, or a
429. The server takes 96 requests at once, so that it has to refuse some. Those who hang up send prompts that nobody has
sent before, which keeps the cache turning over. It exits with 1 if any reply is wrong.
"""

import argparse
import asyncio
import io
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
from hosting_servers import Server, questions, seal_this_process, starting_run
from measure import pss

import outlast

CLIENTS = 200
QUESTIONS = 64
NEW_TOKENS = 24
BAD_BODIES = [
    b"{",
    b"\xff" * 100,
    b" " * 9_000_000,
    json.dumps({"model": "other", "messages": [{"role": "user", "content": "a"}]}).encode(),
    json.dumps({"model": "start", "messages": [{"role": "user", "content": "a b " * 9000}]}).encode(),
    json.dumps({"model": "start", "messages": [{"role": "user", "content": "a"}], "audio": {}}).encode(),
]


def body_of(question: str, max_tokens: int, stream: bool) -> dict:
    return {
        "model": "start",
        "messages": [{"role": "user", "content": question}],
        "max_tokens": max_tokens,
        "stream": stream,
    }


async def ask(session: aiohttp.ClientSession, generator: random.Random, expected: dict[str, str]) -> str:
    question = generator.choice(list(expected))
    stream = generator.random() < 0.5
    async with session.post("chat/completions", json=body_of(question, NEW_TOKENS, stream)) as reply:
        text = await reply.text()
    if reply.status != 200:
        return "refused with 429" if reply.status == 429 else f"WRONG: status {reply.status}"
    if stream:
        chunks = [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data: {")]
        answer = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    else:
        answer = json.loads(text)["choices"][0]["message"]["content"]
    return "answered rightly" if answer == expected[question] else "WRONG: another answer"


async def misbehave(session: aiohttp.ClientSession, generator: random.Random, expected: dict[str, str]) -> str:
    await asyncio.sleep(generator.expovariate(1 / 10))
    if generator.random() < 0.5:
        async with session.post("chat/completions", data=io.BytesIO(generator.choice(BAD_BODIES))) as reply:
            is_refused = reply.status in (400, 404, 413, 429) and "message" in (await reply.json())["error"]
        return "bad request refused" if is_refused else f"WRONG: a bad request got {reply.status}"
    body = body_of(f"{generator.random()} {generator.choice(list(expected))}", 2000, generator.random() < 0.5)
    with suppress(TimeoutError):
        async with asyncio.timeout(generator.expovariate(1 / 5)), session.post("chat/completions", json=body) as reply:
            await reply.read()
    return "hung up, or tried to"


async def soak(server: Server, expected: dict[str, str], seconds: float) -> Counter[str]:
    counts: Counter[str] = Counter()
    end = time.monotonic() + seconds

    async def client(number: int) -> None:
        generator = random.Random(number)
        while time.monotonic() < end:
            await asyncio.sleep(generator.expovariate(1 / 3))
            try:
                outcome = await (ask if number % 3 else misbehave)(session, generator, expected)
            except aiohttp.ClientError as error:
                outcome = f"WRONG: {type(error).__name__}" if number % 3 else "bad request cut off"
            counts[outcome] += 1

    async def watch_memory() -> None:
        for tenth in range(11):
            print(f"after {tenth * seconds / 10:.0f} s: {pss(server.process.pid) / 1e6:,.0f} MB", flush=True)
            await asyncio.sleep(seconds / 10 * (tenth < 10))

    async with server.session() as session:
        await asyncio.gather(watch_memory(), *map(client, range(CLIENTS)))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    seal_this_process()
    with tempfile.TemporaryDirectory() as scratch:
        run = starting_run(Path(scratch))
        rows = run.predict([{"prompt": question} for question in questions()[:QUESTIONS]], max_new_tokens=NEW_TOKENS)
        outlast.unload_model()
        expected = {row["prompt"]: row["prediction"] for row in rows}
        with Server("outlast --max-requests 96", run) as server:
            counts = asyncio.run(soak(server, expected, 60 * options.minutes))
            print(*(f"{count:,} {outcome}" for outcome, count in counts.most_common()), sep="\n")
            print(f"The server printed:\n{server.log.read_text()[-2000:]}")
    sys.exit(any(outcome.startswith("WRONG") for outcome in counts))


if __name__ == "__main__":
    main()
