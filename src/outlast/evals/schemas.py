"""A JSON schema that answers are held to, and the check that a job's own answers could be given under it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.conversation import Conversation
from outlast.data.formats.source import Source
from outlast.data.sampling.training_data import file_sources, source_at, training_sources
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.errors import InputError
from outlast.inference.grammars import Grammar, GrammarError, Grammars
from outlast.job.resolved import DataSpec
from outlast.job.settings.evals import GenerateEval
from outlast.models.chat.template import ChatTemplate
from outlast.storage import cache
from outlast.storage.records import Json
from outlast.text import counted

_FINDINGS_CACHE = "schema_checks"
_CHECK_VERSION = 1
_FIX_EITHER = "Fix the row or the schema"


@dataclass(frozen=True)
class Misfit:
    """Why a model that is held to a schema could not give a row's answer. Neither text has a full stop."""

    cause: str
    fix: str


@dataclass(frozen=True)
class Findings:
    """How the answers of one source fit a schema."""

    answers: int
    misfits: int
    first_place: str
    """The file and line of the first answer that does not fit, or ""."""
    cause: str
    fix: str


class AnswerSchema:
    """A JSON schema, compiled for one tokenizer. Creating it raises `InputError` if answers cannot be held to it."""

    def __init__(self, schema: Json, tokenizer: PreTrainedTokenizerBase, key: str) -> None:
        """`key` is the setting or the option that gave the schema, for errors."""
        self.schema = schema
        self._key = key
        self._tokenizer = tokenizer
        self._grammars = Grammars(tokenizer)
        self._renderer = ConversationRenderer(ChatTemplate(tokenizer))
        names_draft = isinstance(schema.get("$schema"), str)
        validator_class = validator_for(schema, Draft202012Validator) if names_draft else Draft202012Validator
        try:
            validator_class.check_schema(schema)
            self._json_alone = self._grammars.bare(schema)
        except SchemaError as error:
            raise InputError(f"{key}: at {error.json_path}, {error.message:.200}. Fix the schema.", key) from None
        except GrammarError as error:
            fix = "Remove or change that part of the schema."
            raise InputError(f"{key}: answers cannot be held to this schema: {error}. {fix}", key) from None
        # With an empty registry, a `$ref` is never fetched.
        self._validator = validator_class(schema, registry=Registry())

    def grammar_after(self, prompt: Sequence[int]) -> Grammar:
        """Return the grammar of the replies to a prompt, which may reason first if the chat template allows that."""
        try:
            return self._grammars.for_schema(self.schema, prompt)
        except GrammarError as error:
            cause = f"this model's answers cannot be held to a schema: {error}"
            raise InputError(f"{self._key}: {cause}. Do without the schema.", self._key) from None

    def findings_in(self, source: Source) -> Findings:
        """Check the last reply of each of a source's rows. The cache keeps the result, so a file is read only once."""
        files = [(source.place(index, 1, 1), file.checked.content.hash) for index, file in enumerate(source.files)]
        reading = [repr(source.columns), source.encoding, source.max_chars]
        model = [self._tokenizer.chat_template, self._tokenizer.eos_token]
        name = cache.hash_values(_CHECK_VERSION, json.dumps(self.schema), files, reading, model)
        if stored := cache.load_json(_FINDINGS_CACHE, name):
            return Findings(**stored)
        answers = 0
        misfits = 0
        first_place = ""
        first = Misfit("", "")
        for place, conversation in answered_rows(source):
            answers += 1
            if self._allows(conversation):
                continue
            misfits += 1
            if not first_place:
                first_place = place
                first = self._explain(conversation)
        findings = Findings(answers, misfits, first_place, first.cause, first.fix)
        cache.save_json(_FINDINGS_CACHE, name, vars(findings))
        return findings

    def _allows(self, conversation: Conversation) -> bool:
        """Return whether the grammar could produce the last reply, which then fits the schema too."""
        return not self._misfit_of_form(conversation) and self._json_alone.allows(self._tokens(conversation))

    def _tokens(self, conversation: Conversation) -> list[int]:
        return self._tokens_of(self._renderer.answer(conversation).strip())

    def _tokens_of(self, text: str) -> list[int]:
        """Return ordinary tokens that spell a text, even where it quotes a special token or has a lone surrogate."""
        return self._grammars.vocabulary.greedy_tokenize(text.encode(errors="replace").decode())

    def _misfit_of_form(self, conversation: Conversation) -> Misfit | None:
        """Return what is wrong with a reply that is more than, or less than, a whole answer in text."""
        reply = conversation.last_reply
        if "tool_calls" in reply:
            return Misfit("the reply calls a tool, which the schema does not allow", "Remove the row, or the schema")
        if conversation.prefill.lstrip().startswith(("{", "[", '"')):
            cause = "the prompt holds the start of the answer, and under a schema the model writes all of it"
            return Misfit(cause, "Move that text into the answer")
        reasoning = self._renderer.reasoning(conversation)
        if reasoning and reasoning in reply["content"] and not self._grammars.allows_reasoning:
            cause = "the reply begins with reasoning, which under a schema needs a chat template that has reasoning"
            return Misfit(cause, "Move the reasoning into the JSON's first field, or use a model that reasons")
        return None

    def _explain(self, conversation: Conversation) -> Misfit:
        """Return why the grammar could not produce the last reply."""
        if misfit := self._misfit_of_form(conversation):
            return misfit
        answer = self._renderer.answer(conversation).strip()
        if answer.startswith(("```", "~~~")):
            return Misfit("the answer is in a code fence, and the schema allows only bare JSON", "Remove the fence")
        try:
            value = json.loads(answer)
            error = best_match(self._validator.iter_errors(value))
        except (ValueError, RecursionError) as problem:
            return Misfit(f"the answer is not JSON ({problem})", "Fix the row")
        except Unresolvable:
            error = None
        if error:
            return Misfit(
                f"the answer does not fit the schema: at {error.json_path}, {error.message:.200}", _FIX_EITHER
            )
        if disorder := _keys_out_of_order(value, self.schema, self.schema):
            cause = f"the answer has {disorder[0]!r:.60} before {disorder[1]!r:.60}, and the model must write keys"
            return Misfit(f"{cause} in the schema's order", "Give the rows and the schema's properties one order")
        rest = self._rest_beyond_grammar(self._tokens(conversation))
        if "\\u" in answer and self._json_alone.allows(self._tokens_of(json.dumps(value, ensure_ascii=False))):
            cause = (
                "the answer spells a key or a value of an enum with \\u, and the model must write the character itself"
            )
            return Misfit(cause, "Write the answers without such escapes, as json.dumps does with ensure_ascii=False")
        cause = f"the schema does not let the model write the answer from {rest[:30]!r} on"
        return Misfit(cause, "Check the order of keys, the formats, the spelling of numbers and the spacing there")

    def _rest_beyond_grammar(self, tokens: list[int]) -> str:
        matcher = self._json_alone.matcher()
        allowed = next((index for index, token in enumerate(tokens) if not matcher.consume(token)), len(tokens) - 1)
        return self._grammars.vocabulary.decode_str(tokens[allowed:])


def answered_rows(source: Source) -> Iterator[tuple[str, Conversation]]:
    """Yield the place and the conversation of each good row that has an answer. Of a pair, that is the chosen side."""
    for entry in source.entries(need_answer=False, whole_documents=True):
        if isinstance(entry.parsed, tuple) and entry.parsed[0].is_answered:
            yield source.place(*entry.place), entry.parsed[0]


def check_answers(schema: AnswerSchema, spec: GenerateEval, data: DataSpec, key: str, compares: bool) -> list[str]:
    """Hold the answers that an eval scores, and those that the job learns, to the eval's schema. Returns warnings.

    A misfit raises `InputError`, except in training rows that may be of another task than the eval's. `compares` is
    whether the eval's match compares whole answers with the rows' own, which may otherwise be notes for a reward.
    """
    learns_answers = bool(data.train) and not data.prompts
    own_files = [source_at(path, data, f"{key}.data") for path in spec.data or ()]
    held_out_files = [] if spec.has_own_rows else file_sources(data, spec.split)
    training = list(training_sources(data))
    scores_training_files = not spec.has_own_rows and not held_out_files
    is_one_task = scores_training_files or (not spec.has_own_rows and len(training) == 1)

    required = []
    if (learns_answers and is_one_task) or (compares and scores_training_files):
        required += training
    if compares or learns_answers:
        required += held_out_files
    if compares:
        required += own_files
    for source in required:
        source.prompts_only = False
        findings = schema.findings_in(source)
        if findings.misfits:
            raise InputError(f"{_first_misfit(findings)} {_share(findings)} {key}.schema.", f"{key}.schema")
    if is_one_task or not learns_answers:
        return []
    # A source in which nothing fits is taken for another task's, unless no source is left for the eval's own.
    all_findings = [schema.findings_in(source) for source in training]
    of_this_task = [findings for findings in all_findings if findings.misfits < findings.answers] or all_findings
    return [
        f"{_first_misfit(findings)} {_share(findings)} its schema, which is right only if they are of another task."
        for findings in of_this_task
        if findings.misfits
    ]


def _first_misfit(findings: Findings) -> str:
    return f"{findings.first_place}: {findings.cause}. {findings.fix}."


def _share(findings: Findings) -> str:
    return f"{findings.misfits:,} of {counted(findings.answers, 'answer')} there cannot be given under"


def _keys_out_of_order(value: object, schema: Any, root: Json) -> tuple[str, str] | None:
    """Return two neighbouring keys of an object, at any depth, that the schema lists the other way round."""
    if not isinstance(schema, dict):
        return None
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.count("/") == 2:
        _, group, name = reference.split("/")
        schema = root.get(group, {}).get(name)
        if not isinstance(schema, dict):
            return None
    children = []
    if isinstance(value, list):
        children = [(item, schema.get("items")) for item in value]
    elif isinstance(value, dict):
        properties = schema.get("properties", {})
        ranks = {name: rank for rank, name in enumerate(properties)}
        for before, after in pairwise(value):
            if ranks.get(before, len(ranks)) > ranks.get(after, len(ranks)):
                return before, after
        children = [(item, properties.get(name)) for name, item in value.items()]
    return next(filter(None, (_keys_out_of_order(item, inner, root) for item, inner in children)), None)
