"""The tools of one chat request: reading the model's calls, and the grammar that forces a good call."""

import json
import secrets

from outlast.hosting.bodies import ChatBody, Function, Tool
from outlast.hosting.errors import ApiError
from outlast.hosting.served_model import ServedModel
from outlast.inference.grammars import Grammar, GrammarError
from outlast.inference.json_rules import json_rule
from outlast.inference.responses import Response
from outlast.models.chat.call_arguments import JsonArguments
from outlast.models.chat.tool_calls import PLAIN_JSON, CallFormat, ToolCall
from outlast.storage.records import Json

_MAX_FORCED_CALLS = 8
_NO_PARAMETERS: Json = {"type": "object", "properties": {}, "additionalProperties": False}


class Tools:
    """The tools that a request lets the model call. Creating it compiles their schemas, and may raise ApiError."""

    def __init__(self, body: ChatBody, model: ServedModel, prompt: list[int]) -> None:
        self._model = model
        self._format = model.call_format or PLAIN_JSON
        self._functions = {tool.function.name: tool.function for tool in body.tools}
        if len(self._functions) < len(body.tools):
            raise ApiError("Two tools have the same name. Rename one.", "tools")
        self.is_forced = body.tool_choice != "auto"
        self._max_calls = _MAX_FORCED_CALLS if body.parallel_tool_calls else 1
        if isinstance(body.tool_choice, Tool):
            name = body.tool_choice.function.name
            if name not in self._functions:
                raise ApiError(f"tool_choice names {name}, which is not among the tools.", "tool_choice")
            self._functions = {name: self._functions[name]}
            self._max_calls = 1
        if not model.call_format:
            # Libraries ask for an object by forcing a call of one function. That needs no tools in the prompt.
            if not self.is_forced or len(self._functions) > 1:
                cause = (
                    f"The chat template of {model.name} writes no tool calls, so tool_choice must name one function."
                )
                raise ApiError(
                    f"{cause} Or use response_format, or train with a data.chat_template that has tools.", "tools"
                )
            self._max_calls = 1
        self._schemas = {name: _parameters_of(function) for name, function in self._functions.items()}
        self._strict_grammars = {
            name: self._strict_grammar(name) for name, each in self._functions.items() if each.strict
        }
        self._forced_format = self._format if isinstance(self._format.style, JsonArguments) else PLAIN_JSON
        self.grammar = self._forcing_grammar(prompt)
        """It allows only calls of these tools, with arguments that fit."""

    @property
    def start(self) -> str:
        """The text with which the model's calls begin. A stream holds it back."""
        return self._format.tag or self._format.opening[:1]

    def read(self, response: Response, was_forced: bool) -> tuple[str, list[ToolCall]]:
        """Return an answer's own text, and its calls. A call that is malformed or cut off is neither."""
        call_format = self._forced_format if was_forced else self._format
        answer = response.answer
        parse = call_format.parse if response.finished else call_format.parse_cut
        parsed = parse(answer, self._schemas)
        # Where no tag marks a call, an object with a name that is no tool's is an ordinary answer.
        if parsed and (call_format.tag or parsed[1][0].name in self._functions):
            text, calls = parsed
            return text, calls if self._max_calls > 1 else calls[:1]
        if was_forced:
            return "", []
        if call_format.tag and call_format.tag in answer:
            return answer.partition(call_format.tag)[0].rstrip(), []
        return answer, []

    def has_bad_call(self, response: Response) -> bool:
        """Return whether a free answer has a malformed call, or one of an unknown tool or against a strict schema."""
        _, calls = self.read(response, was_forced=False)
        if not calls:
            return bool(self._format.tag and self._format.tag in response.answer)
        for name, arguments in calls:
            grammar = self._strict_grammars.get(name)
            if name not in self._functions:
                return True
            if grammar and not self._model.grammars.allows(grammar, json.dumps(arguments, ensure_ascii=False)):
                return True
        return False

    def _strict_grammar(self, name: str) -> Grammar:
        try:
            return self._model.grammars.bare(self._schemas[name])
        except GrammarError as error:
            raise ApiError(f"The parameters of {name} cannot be enforced: {error}.", "tools") from None

    def _forcing_grammar(self, prompt: list[int]) -> Grammar:
        """A tool that is not strict, and whose schema cannot be enforced, takes any object."""
        try:
            return self._grammar_of(self._forced_format, self._schemas, prompt)
        except GrammarError:
            schemas = {name: self._enforceable(schema) for name, schema in self._schemas.items()}
        try:
            return self._grammar_of(self._forced_format, schemas, prompt)
        except GrammarError as error:
            raise ApiError(f"Calls of these tools cannot be enforced: {error}.", "tools") from None

    def _enforceable(self, schema: Json) -> Json:
        try:
            self._model.grammars.bare(schema)
        except GrammarError:
            return {"type": "object"}
        return schema

    def _grammar_of(self, call_format: CallFormat, schemas: dict[str, Json], prompt: list[int]) -> Grammar:
        assert isinstance(call_format.style, JsonArguments)
        literal = self._model.grammars.literal
        after_name = call_format.style.after_name
        call = " | ".join(f"{literal(name + after_name)} {json_rule(schema)}" for name, schema in schemas.items())
        further = ""
        if call_format.separator is not None and self._max_calls > 1:
            further = f"({literal(call_format.separator)} call){{0,{self._max_calls - 1}}}"
        rule = f"{literal(call_format.opening)} call {further} {literal(call_format.ending)}\ncall: {call}"
        return self._model.grammars.for_rule(rule, prompt)


def as_openai_call(call: ToolCall) -> Json:
    # Mistral's templates take only ids of nine letters and digits.
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _parameters_of(function: Function) -> Json:
    if not function.parameters:
        return _NO_PARAMETERS
    if function.parameters.get("type", "object") != "object" or not isinstance(
        function.parameters.get("properties", {}), dict
    ):
        raise ApiError(f"The parameters of {function.name} must be the schema of an object.", "tools")
    # A forced call makes up no argument, unless the schema allows others in so many words.
    closed = {"additionalProperties": False} if "properties" in function.parameters else {}
    return closed | function.parameters | {"type": "object"}
