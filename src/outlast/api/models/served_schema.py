"""The JSON schema that `predict` and `chat` hold a model's answers to."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary

from outlast.errors import InputError
from outlast.storage.records import Json

if TYPE_CHECKING:
    from outlast.api.models.loaded_model import LoadedModel
    from outlast.evals.schemas import AnswerSchema

SchemaArgument = Mapping[str, Any] | str | os.PathLike[str] | None
"""A schema, or the path of its file. None stands for the job's own, and `none` for no schema."""
SchemaChoice = Json | Literal["none"] | None
"""A `SchemaArgument` whose file has been read."""

_LAST_COMPILED: "WeakKeyDictionary[LoadedModel, AnswerSchema]" = WeakKeyDictionary()


def schema_choice(given: SchemaArgument) -> SchemaChoice:
    """Read a caller's `schema`. Raises `InputError` if it is no schema."""
    from outlast.job.settings.schemas import bare_schema, read_schema

    if given is None:
        return None
    if given == "none":
        return "none"
    if isinstance(given, str | os.PathLike):
        return read_schema(Path(given).expanduser())
    try:
        return bare_schema(json.loads(json.dumps(dict(given) if isinstance(given, Mapping) else given)))
    except (ValueError, TypeError) as error:
        raise InputError(f"schema: {error}.") from None


def served_schema(model: "LoadedModel", choice: SchemaChoice) -> "AnswerSchema | None":
    """Return the chosen schema, compiled for a model. That takes a second, so the last is kept with the model."""
    from outlast.evals.schemas import AnswerSchema
    from outlast.exports.decoding import scored_schema

    schema = scored_schema(model.job) if choice is None else choice
    if not isinstance(schema, dict):
        return None
    kept = _LAST_COMPILED.get(model)
    if not kept or json.dumps(kept.schema) != json.dumps(schema):
        kept = AnswerSchema(schema, model.tokenizer, "--schema" if choice else "the job's schema")
        _LAST_COMPILED[model] = kept
    return kept
