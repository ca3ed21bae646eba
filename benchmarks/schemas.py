"""Sampled answers under ten JSON schemas: whether `jsonschema` accepts each, and their speed against free answers.

SmolLM2-135M-Instruct samples at temperature 1 in fp32, with at most 64 new tokens. Each schema's batch is followed
by a free batch with the same prompts and seeds, whose answers are held to the same lengths, so that both do
the same work. The time includes compiling the schema. It exits with 1 if a whole answer does not fit.
"""

import argparse
import json
import sys
import time
from dataclasses import replace

import jsonschema
from measure import in_a_line
from training_jobs import MODEL
from transformers import AutoModelForCausalLM, AutoTokenizer

from outlast.data.prompting.prompts import prompt_tokens
from outlast.inference.grammars import Grammars
from outlast.inference.local import make_sampler
from outlast.inference.responses import TextSampler
from outlast.inference.sampler import CompletionRequest
from outlast.inference.sampling import Sampling


def record(**properties: dict) -> dict:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT = {"type": "string"}
SCHEMAS = {
    "a person": record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "a review's sentiment": record(sentiment={"enum": ["good", "bad", "mixed"]}, sure={"type": "boolean"}),
    "three colours": {"type": "array", "items": TEXT | {"maxLength": 12}, "minItems": 3, "maxItems": 3},
    "an event": record(day=TEXT | {"format": "date"}, code=TEXT | {"pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "a place": record(
        city=TEXT, at=record(lat={"type": "number", "minimum": -90, "maximum": 90}, lon={"type": "number"})
    ),
    "a pet or none": record(
        pet={"anyOf": [record(kind={"const": "cat"}, lives={"type": "integer"}), {"type": "null"}]}
    ),
    "a small tree": {
        "$defs": {
            "node": record(name=TEXT, children={"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2})
        },
        "$ref": "#/$defs/node",
    },
    "prices by fruit": {"type": "object", "additionalProperties": {"type": "number", "exclusiveMinimum": 0}},
    "a name and an even number": {
        "type": "array",
        "prefixItems": [TEXT, {"type": "integer", "multipleOf": 2}],
        "items": False,
        "minItems": 2,
    },
    "a book": {
        "type": "object",
        "properties": {"title": TEXT, "année": {"type": ["integer", "null"]}},
        "required": ["title"],
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--answers", type=int, default=100, help="for each schema")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sampler = TextSampler(
        make_sampler(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), tokenizer), tokenizer
    )
    grammars = Grammars(tokenizer)
    grammars.for_schema({})
    sampler.respond([CompletionRequest([1, 2], 2)])
    totals = {"fit": 0, "cut": 0, "misfit": 0, "tokens": 0, "held s": 0.0, "free s": 0.0}
    for subject, schema in SCHEMAS.items():
        prompt = prompt_tokens([{"role": "user", "content": f"Make up {subject}, as short JSON."}], tokenizer)
        free = [CompletionRequest(prompt, 64, Sampling(1), (seed,)) for seed in range(options.answers)]
        began = time.perf_counter()
        grammar = grammars.for_schema(schema, prompt)
        responses = sampler.respond([replace(request, grammar=grammar) for request in free])
        held_seconds = time.perf_counter() - began
        lengths = [len(response.completion.tokens) for response in responses]
        began = time.perf_counter()
        sampler.respond(
            [replace(each, max_new_tokens=n, stop_tokens=()) for each, n in zip(free, lengths, strict=True)]
        )
        free_seconds = time.perf_counter() - began

        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        whole = [response.answer for response in responses if response.finished]
        misfits = [answer for answer in whole if not validator.is_valid(json.loads(answer))]
        figures = {"fit": len(whole) - len(misfits), "cut": len(responses) - len(whole), "misfit": len(misfits)}
        figures |= {"tokens": sum(lengths), "held s": held_seconds, "free s": free_seconds}
        totals = {key: total + figures[key] for key, total in totals.items()}
        print(f"{subject}: {in_a_line(figures)}", *misfits, sep="\n  ", flush=True)
    print(f"In all: {in_a_line(totals)}; {totals['free s'] / totals['held s']:.0%} of the free speed")
    sys.exit(bool(totals["misfit"]))


if __name__ == "__main__":
    main()
