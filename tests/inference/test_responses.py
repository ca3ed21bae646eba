"""Completions as text, whole and streamed."""

import pytest
from support.samplers import ScriptedSampler

from outlast.inference.responses import TextSampler
from outlast.inference.sampler import CompletionRequest
from outlast.models.chat.byte_level import bytes_tokenizer

TOKENIZER = bytes_tokenizer()
THOUGHTFUL = "<think>\nthé or 茶?\n</think>\n\nTea: 茶. Next"


def saying(text):
    return TextSampler(ScriptedSampler(TOKENIZER, [text]), TOKENIZER)


def test_a_response_has_its_reasoning_apart_and_ends_before_a_stop_string():
    requests = [
        CompletionRequest([1], 99),
        CompletionRequest([1], 99, stop_strings=("Next", ".")),
        CompletionRequest([1], 10),
    ]
    whole, stopped, cut = saying(THOUGHTFUL).respond(requests)
    assert (whole.text, whole.reasoning, whole.answer, whole.finished) == (
        THOUGHTFUL,
        "thé or 茶?",
        "Tea: 茶. Next",
        True,
    )
    assert (stopped.text, stopped.answer) == (THOUGHTFUL.removesuffix(". Next"), "Tea: 茶")
    assert (cut.reasoning, cut.answer, cut.finished) == ("th", "", False)


@pytest.mark.parametrize("limit", [10, 99])
def test_streamed_pieces_add_up_to_the_response_and_split_no_character(limit):
    deltas = []
    response = saying(THOUGHTFUL).stream(CompletionRequest([1], limit), deltas.append)
    assert [response] == saying(THOUGHTFUL).respond([CompletionRequest([1], limit)])
    assert "".join(delta.reasoning for delta in deltas) == response.reasoning
    assert "".join(delta.answer for delta in deltas) == response.answer
    assert all(len(delta.answer) <= 1 for delta in deltas), "the answer comes as it is generated"
