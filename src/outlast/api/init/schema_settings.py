"""Inferring a JSON schema for a starter job whose answers are JSON objects."""

import json
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from genson import SchemaBuilder
from transformers import PreTrainedTokenizerBase

from outlast.api.init.draft import Draft, Setting, as_job_dict
from outlast.data.formats.source import Source
from outlast.data.sampling.training_data import training_sources
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.errors import InputError
from outlast.evals.schemas import AnswerSchema, answered_rows
from outlast.job.loader import read_job
from outlast.job.resolved import ModelJob
from outlast.models.chat.template import ChatTemplate
from outlast.storage.records import Json

_EVAL_KEY = "evals.answers"
_MAX_KEYS = 100
"""An object with more different keys than this over all rows has data for its keys, such as names or dates."""
_MAX_DEPTH = 10

_Path = tuple[str | None, ...]
"""The keys that lead to a value within an answer. None stands for any item of a list."""
_KeysByPath = dict[_Path, dict[str, set[str]]]
"""For the objects at each path, their keys, each with the keys that some answer has directly before it."""


class _NoSchemaError(Exception):
    """No schema suits the answers. The message says why, and has no full stop."""


def schema_settings(draft: Draft, tokenizer: PreTrainedTokenizerBase) -> Draft:
    """Return the draft's eval of JSON answers with a schema that all of them fit, or with a comment on why not."""
    settings, comment = draft.get(_EVAL_KEY, Setting(None))
    if not isinstance(settings, dict) or settings["match"] != "json":
        return {}
    (source,) = training_sources(ModelJob.of(read_job(as_job_dict(draft))).data_spec(pairs=False))
    try:
        schema = _infer(source, ConversationRenderer(ChatTemplate(tokenizer)))
        findings = AnswerSchema(schema, tokenizer, "the inferred schema").findings_in(source)
        if findings.misfits:
            raise _NoSchemaError(f"{findings.first_place}: {findings.cause}")
    except (_NoSchemaError, InputError) as error:
        return {_EVAL_KEY: Setting(settings, f"{comment}. No schema: {error}")}
    comment = "which fields of each answer are right; the model may write only JSON that fits the schema"
    return {_EVAL_KEY: Setting(settings | {"schema": schema}, comment)}


def _infer(source: Source, renderer: ConversationRenderer) -> Json:
    """Return the schema of a source's answers: their keys in their order, with types, but with no limits on values."""
    builder = SchemaBuilder(schema_uri=None)
    keys: _KeysByPath = defaultdict(dict)
    for place, conversation in answered_rows(source):
        try:
            value = json.loads(renderer.answer(conversation))
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise _NoSchemaError(f"{place}: the answer is not a bare JSON object")
        _note_keys(value, (), keys)
        builder.add_object(value)
    return _closed(builder.to_schema(), (), keys)


def _note_keys(value: object, path: _Path, keys: _KeysByPath) -> None:
    """Add the keys of each object within a value to `keys`."""
    if len(path) > _MAX_DEPTH:
        raise _NoSchemaError(f"the answers are nested more than {_MAX_DEPTH} deep")
    if isinstance(value, list):
        for item in value:
            _note_keys(item, (*path, None), keys)
    elif isinstance(value, dict):
        for key, item in value.items():
            keys[path].setdefault(key, set())
            _note_keys(item, (*path, key), keys)
        for before, after in pairwise(value):
            keys[path][after].add(before)
        if len(keys[path]) > _MAX_KEYS:
            raise _NoSchemaError(f"an object has over {_MAX_KEYS} different keys, so new rows may need others")


def _closed(schema: Json, path: _Path, keys: _KeysByPath) -> Json:
    """Return genson's schema with each object's keys in the answers' order, and with no other keys allowed."""
    if schema == {"type": "null"} and path:
        return {}  # No row shows what the value is when it is known.
    closed = dict(schema)
    if "anyOf" in schema:
        options = schema["anyOf"]
        closed["anyOf"] = [option if option == {"type": "null"} else _closed(option, path, keys) for option in options]
    if "items" in schema:
        closed["items"] = _closed(schema["items"], (*path, None), keys)
    if "properties" in schema:
        order = _order_of(keys[path])
        closed["properties"] = {key: _closed(schema["properties"][key], (*path, key), keys) for key in order}
        closed["required"] = [key for key in order if key in schema.get("required", ())]
        closed["additionalProperties"] = False
    return closed


def _order_of(keys_before: dict[str, set[str]]) -> list[str]:
    """Return an order of keys that every answer keeps. If there is none, the check will name a row that differs."""
    graph = {key: sorted(before) for key, before in keys_before.items()}
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError:
        return list(graph)
