"""A contender of generating.py: `generating_peers.py NAME[:SETTING] MODEL SCRATCH`. It answers each line."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

MARK, NEW_TOKENS, STOP = "ANSWERS ", 96, 2
TOOLS = Path(__file__).parents[1] / ".tools"


def outlast(folder, *_):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from outlast.inference.local import make_sampler
    from outlast.inference.sampler import CompletionRequest

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    sampler = make_sampler(model, tokenizer)

    def answer(prompts, limit):
        completions = sampler.complete([CompletionRequest(prompt, limit) for prompt in prompts])
        return [completion.tokens for completion in completions]

    return answer


def transformers(folder, _, batch):
    from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

    from outlast.system.memory import keep_freed_memory

    keep_freed_memory(of_any_size=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def answer(prompts, most):
        config = GenerationConfig(max_new_tokens=most, do_sample=False, eos_token_id=STOP, pad_token_id=STOP)
        if batch == "continuous":
            cache = ContinuousBatchingConfig(num_blocks=256, page_size=32, max_batch_tokens=256)
            found = model.generate_batch(prompts, config, continuous_batching_config=cache, progress_bar=False)
            return [each.generated_tokens for each in found.values()]
        order, said = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), {}
        for start in range(0, len(order), int(batch)):
            places = order[start : start + int(batch)]
            given = tokenizer.pad({"input_ids": [prompts[n] for n in places]}, return_tensors="pt")
            new = model.generate(**given, generation_config=config)[:, given["input_ids"].shape[1] :].tolist()
            said |= {n: row[: [*row, STOP].index(STOP) + 1] for n, row in zip(places, new, strict=True)}
        return [said[n] for n in range(len(prompts))]

    return answer


def fp32_gguf(folder, scratch):
    file = f"{scratch}/f32.gguf"
    if Path(file).exists():
        return file

    from outlast.exports.exporter import write_export
    from outlast.job.loader import read_job
    from outlast.training.planning.plan import plan_training
    from outlast.workers.run_inputs import export_source_of

    exports = {"it": {"format": "gguf", "quantization": "bf16"}}  # as the weights were published
    job = plan_training(read_job({"model": {"pretrained": folder}, "exports": exports})).job
    write_export(export_source_of(job), job.exports["it"], "it", Path(scratch))
    programs = TOOLS / "llama.cpp/bin"
    subprocess.run([programs / "llama-quantize", f"{scratch}/model.gguf", file, "F32"], capture_output=True, check=True)
    return file


def llama_cpp(folder, scratch, _):
    import httpx2

    programs, file, threads = TOOLS / "llama.cpp/bin", fp32_gguf(folder, scratch), os.environ["OMP_NUM_THREADS"]
    options = ["-m", file, "-t", threads, "-np", "32", "-c", "16384", "--offline", "--port", "8080", "--log-disable"]
    server = subprocess.Popen([programs / "llama-server", *options], stdout=subprocess.DEVNULL)
    client = httpx2.Client(base_url="http://127.0.0.1:8080", timeout=None, transport=httpx2.HTTPTransport(retries=8))
    while server.poll() is None and not client.get("/health").is_success:
        time.sleep(0.1)

    def answer(prompts, most):
        body = {"prompt": prompts, "n_predict": most, "samplers": ["top_k"], "top_k": 1, "return_tokens": True}
        found = client.post("/completion", json=body).raise_for_status().json()
        return [each["tokens"] for each in (found if isinstance(found, list) else [found])]

    return answer


def vllm(folder, _, mode):
    # Left alone, it keeps a core for its scheduler.
    os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_NUM_OF_RESERVED_CPU="0")
    from vllm import LLM, SamplingParams

    engine = LLM(folder, dtype="float32", enforce_eager=mode != "compiled", max_model_len=512)

    def answer(prompts, most):
        settings = SamplingParams(temperature=0, max_tokens=most, detokenize=False)
        found = engine.generate([{"prompt_token_ids": each} for each in prompts], settings, use_tqdm=False)
        return [list(each.outputs[0].token_ids) for each in found]

    return answer


if __name__ == "__main__":
    name, _, setting = sys.argv[1].partition(":")
    contenders = {"outlast": outlast, "transformers": transformers, "llama.cpp": llama_cpp, "vllm": vllm}
    answer = contenders[name](*sys.argv[2:], setting)
    for line in sys.stdin:
        print(MARK + json.dumps(answer(*json.loads(line))), flush=True)
