"""A contender of gpu.py's part `generation`: `gpu_generating.py outlast|transformers MODEL PRECISION ROWS TOKENS`.

It answers ROWS random prompts of up to 4 x TOKENS tokens with TOKENS new tokens each, and prints one line of JSON.
"""

import json
import random
import sys
import time
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from outlast.devices.hardware import DTYPES, default_device, hardware_of
from outlast.devices.reproducibility import dependable_kernels
from outlast.inference.local import make_sampler
from outlast.inference.sampler import CompletionRequest
from outlast.inference.sampling import GREEDY, Sampling

SAMPLINGS = {"greedy": GREEDY, "sampled": Sampling(1), "top_p 0.9": Sampling(1, top_p=0.9)}


def outlast(model, tokenizer, prompts: list[list[int]], sampling: Sampling, tokens: int) -> int:
    requests = [
        CompletionRequest(prompt, tokens, sampling, seed=(row,), stop_tokens=()) for row, prompt in enumerate(prompts)
    ]
    return sum(len(completion.tokens) for completion in make_sampler(model, tokenizer).complete(requests))


def transformers(model, tokenizer, prompts: list[list[int]], sampling: Sampling, tokens: int) -> int:
    width = max(map(len, prompts))
    inputs = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    options = {"do_sample": True, "top_p": sampling.top_p, "top_k": 0} if sampling.temperature else {}
    model.generation_config = GenerationConfig(max_new_tokens=tokens, pad_token_id=0, **options)
    return model.generate(inputs, attention_mask=inputs != 0)[:, width:].cpu().numel()


def main(contender: str, folder: str, precision: str, rows: int, tokens: int) -> None:
    device = default_device()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[precision], use_kernels=False).to(device)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chance = random.Random(0)
    prompts = [chance.choices(range(1, 256), k=chance.randint(2 * tokens, 4 * tokens)) for _ in range(rows)]
    answer = {"outlast": outlast, "transformers": transformers}[contender]
    figures = {}
    with dependable_kernels(device, "auto", ()) if contender == "outlast" else nullcontext():
        for name, sampling in SAMPLINGS.items():
            answer(model, tokenizer, prompts, sampling, 4)
            began = time.perf_counter()
            generated = answer(model, tokenizer, prompts, sampling, tokens)
            seconds = time.perf_counter() - began
            assert generated == rows * tokens, f"{generated} tokens in place of {rows * tokens}"
            figures[name] = {"speed": generated / seconds, "memory": hardware_of(device).peak_memory()}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
