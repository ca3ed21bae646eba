"""Every chat template that TRL ships, held to what `apply_chat_template` gives."""

import re

import numpy as np
import pytest
from support.templates import PUBLISHED, TOOLS, conversation, stock_renderings, tokenizer_with

from outlast.data.formats.columns import Columns
from outlast.data.formats.interpret import parse_row
from outlast.data.tokenize.encoder import EncodedRow, Encoder

# What each reply of a family ends with: an answer, and a call.
STOPS = {
    "gptoss": ("<|return|>", "<|call|>"),
    "glm4moe": ("<|user|>", "<|observation|>"),
    "glm5_3": ("<|user|>", "<|observation|>"),
    "gemma4_v10": ("<turn|>", "<|tool_response>"),
    "gemma3": ("<end_of_turn>", None),
    "inkling": ("<|content_model_end_sampling|>",) * 2,
    "muse_glimmer": ("<|eot|>",) * 2,
    "llama3_1": ("<|eot_id|>",) * 2,
    "llama3_1_v2": ("<|eot_id|>", None),
    "phi3": ("<|end|>", None),
    "qwen3": ("<|im_end|>",) * 2,
    "deepseekv3": ("<｜end▁of▁sentence｜>",) * 2,
    "mistral_large_4": ("<|endoftext|>",) * 2,
}
ROWS = [(False, ()), (True, ()), (False, ("Hull",)), (True, ("Hull",)), (True, ("Hull", "Cork"))]


def learned_turns(encoded, tokenizer):
    """The tokens before each learned stretch, and its text."""
    for (row,) in encoded.examples:
        edges = np.flatnonzero(np.diff(np.r_[0, row.loss_mask, 0]))
        for start, end in edges.reshape(-1, 2):
            yield row.tokens[:start].tolist(), tokenizer.decode(row.tokens[start:end].tolist())


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_reply_is_learned_after_its_generation_prompt_and_through_its_stop(name):
    tokenizer = tokenizer_with(name)
    encoder = Encoder(tokenizer, None)
    replies = encoder.renderer.response_parser
    for thinks, ports in ROWS:
        turns, tools = conversation(thinks, ports), TOOLS if ports else None
        (encoded,) = encoder.encode([parse_row({"messages": turns, "tools": tools}, Columns())[1]])
        if "drops tool definitions" in str(encoded):
            assert not any("High water" in text for text in stock_renderings(tokenizer, turns, tools, False))
            tools = None
            (encoded,) = encoder.encode([parse_row({"messages": turns}, Columns())[1]])
        if not isinstance(encoded, EncodedRow):
            assert ports and re.search("drops tool call|refuses the row", str(encoded))
            # It really does: in no spelling does stock rendering show every call and result.
            needed = [*ports, *(f"RESULT{port.upper()}" for port in ports)]
            assert not any(
                all(it in text for it in needed) for text in stock_renderings(tokenizer, turns, tools, False)
            )
            continue
        indices = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        for index, (before, reply) in zip(indices, learned_turns(encoded, tokenizer), strict=True):
            turn, prompts = turns[index], stock_renderings(tokenizer, turns[:index], tools, True)
            assert any(before == tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts)
            own = [turn["content"]] if turn["content"] else list(ports)
            assert re.findall(r"ASK\d|SAY\d|RESULT|Hull|Cork", reply) == own
            assert re.findall(r"THOUGHT\d", reply) in ([turn.get("thinking")], [])
            assert not thinks or turn["thinking"] in reply or encoded.notes & {"reasoning_dropped", "reasoning_off"}
            stops = [
                token
                for token in encoder.renderer.template.added_token_pattern.findall(reply)
                if token in replies.stops
            ]
            assert len(stops) == 1 and reply.endswith(stops[0]), reply
            assert stops[0] == (STOPS[name]["tool_calls" in turn] if name in STOPS else stops[0])
            reasoning, answer = replies.split(tokenizer.decode(before), reply.removesuffix(stops[0]))
            assert reasoning == (turn["thinking"] if "THOUGHT" in reply else "")
            assert "tool_calls" in turn or answer.strip() == turn["content"]
        # Where the history repeats every prompt and every reply, there is one sequence.
        whole = next(stock_renderings(tokenizer, turns, tools, False))
        generated = [tokenizer.decode(before) + reply for before, reply in learned_turns(encoded, tokenizer)]
        assert len(encoded.examples) == 1 or not all(map(whole.startswith, generated[:-1]))
