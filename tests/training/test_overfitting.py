"""Each family with its own template learns one conversation, and its export repeats it under stock transformers."""

import json
import re

import pytest
import torch
from support.families import export_here, save_tiny, stock_model, train_here
from support.templates import conversation, stock_renderings, tokenizer_with
from support.training import small_job
from transformers import AutoTokenizer

# Written to Meta's description of the format, in which calls are a list in Python's syntax.
LLAMA_4 = r"""{{ bos_token }}{% for turn in messages -%}
<|header_start|>{{ 'ipython' if turn.role == 'tool' else turn.role }}<|header_end|>{{ '\n\n' + turn.content }}
{%- for call in turn.tool_calls or [] %}{{ '[' if loop.first else ', ' }}{{ call.function.name }}(
{%- for key, value in call.function.arguments.items() %}{{ key }}={{ value | tojson }}{% endfor -%}
){{ ']' if loop.last else '' }}{% endfor %}<|eot|>{% endfor %}
{%- if add_generation_prompt %}<|header_start|>assistant<|header_end|>{{ '\n\n' }}{% endif %}"""
TWO = ("Hull", "Cork")
# The template, the variables that it needs for reasoning, whether it has any, and the calls that one turn can hold.
FAMILIES = {
    "qwen3_moe": ("qwen3", {}, True, TWO),
    "qwen3_5": ("qwen3_5_think", {}, True, TWO),
    "gpt_oss": ("gptoss", {}, True, TWO[:1]),
    "glm4_moe": ("glm4moe", {}, True, TWO),
    "deepseek_v3": ("deepseekv3", {}, False, TWO),
    "llama4": (LLAMA_4, {}, False, TWO),
    "gemma3": ("gemma3", {}, False, ()),
    "gemma4": ("gemma4_v10", {"enable_thinking": True}, True, TWO),
    "mistral3": ("mistral_medium_3_5", {"reasoning_effort": "high"}, True, TWO),
    "lfm2": ("lfm2_2_5_v4", {}, True, TWO),
    "nemotron_h": ("nemotron_3_nano", {}, True, TWO),
}


@pytest.mark.parametrize(
    "family",
    [pytest.param(it, marks=pytest.mark.slow if it == "glm4_moe" else pytest.mark.long) for it in FAMILIES],
)
def test_the_export_repeats_each_reply_and_stops_by_itself(family, tmp_path):
    template, kwargs, thinks, ports = FAMILIES[family]
    turns = conversation(thinks, ports)
    if len(ports) == 1:  # Harmony makes one call a turn
        turns[5:5] = conversation(thinks, TWO[1:])[3:5]
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": turns}))
    job = small_job(
        save_tiny(tmp_path / "start", family, tokenizer_with(template)),
        rows,
        data={"chat_template": None, "template_kwargs": kwargs, "seq_len": 2048},
        train={"lr": 4e-3},
        exports={"hf": {"format": "hf"}},
    )
    # Over some hundreds of tokens, a higher mean leaves room for one whose probability is under a half.
    plan, learner, _ = train_here(job, 600, until=0.001)
    folder = export_here(plan, learner, "hf", tmp_path / "hf")

    model, tokenizer = stock_model(folder), AutoTokenizer.from_pretrained(folder)
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant":
            prompt = stock_prompt(tokenizer, turns[:index])
            new = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=400, do_sample=False)
            new = new[0, prompt.shape[1] :].tolist()
            reply = tokenizer.decode(new)
            assert len(new) < 400 and new[-1] in model.generation_config.eos_token_id, reply
            calls = [call["function"]["arguments"]["port"] for call in turn.get("tool_calls", ())]
            said = re.findall(r"THOUGHT\d|SAY\d|ASK|RESULT|Hull|Cork", reply)
            assert said == [each for each in (turn.get("thinking"), turn["content"], *calls) if each], reply


def stock_prompt(tokenizer, turns):
    return torch.tensor(
        [tokenizer.encode(next(stock_renderings(tokenizer, turns, None, True)), add_special_tokens=False)]
    )
