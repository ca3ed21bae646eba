"""A model with random weights, held to schemas."""

import json
from datetime import date
from itertools import product

import jsonschema
import pytest
from support.samplers import lively
from support.templates import tokenizer_with, user

from outlast.data.prompting.prompts import prompt_tokens
from outlast.inference.grammars import GrammarError, Grammars
from outlast.inference.local import make_sampler
from outlast.inference.responses import TextSampler
from outlast.inference.sampler import CompletionRequest
from outlast.inference.sampling import Sampling
from outlast.models.chat.byte_level import bytes_tokenizer

TOKENIZER = bytes_tokenizer()
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "$defs": {"tag": {"enum": ["é", "b", None]}},
    "required": ["name", "tags", "age"],
    "additionalProperties": False,
}
ANSWER = {"name": "Zoë", "tags": ["b"], "age": 7}


@pytest.mark.parametrize("backend", ["auto", "plain"])
def test_every_answer_fits_or_is_marked_as_cut(tmp_path, backend):
    model = lively(tmp_path, "llama", vocab_size=300)
    sampler = TextSampler(make_sampler(model, TOKENIZER, backend=backend), TOKENIZER)
    grammar = Grammars(TOKENIZER).for_schema(SCHEMA)
    requests = [CompletionRequest([1], 250 if seed else 9, Sampling(1), (seed,), grammar=grammar) for seed in range(12)]
    cut, *others = sampler.respond(requests)
    assert not cut.finished and sum(response.finished for response in others) > 8
    for response in others:
        if response.finished:
            jsonschema.validate(json.loads(response.answer), SCHEMA)


def test_json_may_be_spaced_as_the_model_learned_it_but_not_without_end():
    grammar = Grammars(TOKENIZER).for_schema(SCHEMA)
    for options in ({}, {"indent": 4}, {"separators": (",", ":")}, {"ensure_ascii": False}):
        assert grammar.allows(TOKENIZER.encode(json.dumps(ANSWER, **options))), options
    assert not grammar.allows(TOKENIZER.encode(json.dumps(ANSWER).replace(" ", "\n" * 50)))
    assert not grammar.allows(TOKENIZER.encode(json.dumps(ANSWER | {"age": 121})))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "http://127.0.0.1:9/schema"}, "127.0.0.1"),
        ({"properties": {"a": {"anyOf": [{"pattern": "^(?!x)"}]}}}, "^at /properties/a/anyOf/0: regex .* look-ahead"),
        ({"properties": {"a": {"items": {"format": "uuid4"}}}}, "^at /properties/a/items: Unknown format: uuid4"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(GrammarError, match=cause):
        Grammars(TOKENIZER).for_schema(schema)


@pytest.mark.parametrize(
    ("template", "allowed", "forbidden"),
    [
        ("qwen3", ["<think>\nSo { it is.\n</think>\n\n7", "<think>\n\n</think>\n\n7"], ["So 7", "<think>7"]),
        ("qwen3_5_think", ["So.\n</think>\n\n7"], ["7"]),
        ("llama3", ["7"], ["<think>So.</think>7"]),
        (
            "gptoss",
            [
                "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>7",
                "<|channel|>final<|message|>7",
            ],
            ["7"],
        ),
    ],
)
def test_a_model_that_reasons_is_free_until_its_answer(template, allowed, forbidden):
    tokenizer = tokenizer_with(template)
    grammar = Grammars(tokenizer).for_schema({"type": "integer"}, prompt_tokens([user("?")], tokenizer))
    texts = allowed + forbidden
    assert [text for text in texts if grammar.allows(tokenizer.encode(text, add_special_tokens=False))] == allowed


def test_only_a_day_that_the_calendar_has_is_a_date():
    grammars = Grammars(TOKENIZER)
    dates, times = (grammars.bare({"items": {"type": "string", "format": name}}) for name in ("date", "date-time"))
    for day in product(["0000", "0001", "1900", "2000", "2023", "2024"], ["02", "04", "12"], ["00", "28", "29", "31"]):
        text = "-".join(day)
        try:
            is_real = bool(date.fromisoformat(text))
        except ValueError:
            is_real = False
        assert grammars.allows(dates, f'["{text}"]') == grammars.allows(times, f'["{text}T10:00:59Z"]') == is_real, text
    assert not grammars.allows(times, '["2024-01-01T10:00:60Z"]')
