"""The bodies of requests. A parameter that is not listed here is refused, since it would be ignored."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, field_validator, model_validator

from outlast.hosting.errors import ApiError
from outlast.inference.sampling import Penalties, Sampling

MAX_CHOICES = 128
_GREEDY_BELOW = 1e-5
"""A lower temperature would overflow the logits, and means greedy anyway."""

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, StringConstraints(max_length=200)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Token = Annotated[int, Field(ge=0)]
TemplateValue = bool | int | Name
Schema = dict[str, Any]


class _Part(BaseModel):
    """An object within a request. As in OpenAI's API, null means the same as leaving a field out."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Part):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Part):
    """What both routes take."""

    model: str
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    """Not OpenAI's, but vLLM and llama.cpp have it. For them too, 0 and -1 turn it off."""
    repetition_penalty: Literal[1] = 1
    min_p: Literal[0] = 0
    seed: int = Field(default_factory=lambda: secrets.randbits(63))
    stop: StopString | Annotated[list[StopString], Field(max_length=32)] = []
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Token, Annotated[float, Field(ge=-100, le=100)]] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    """It only names the caller, and so asks for nothing."""

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Read a request's bytes, or raise an ApiError that names the parameter at fault."""
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise _refusal(error) from None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    @property
    def penalties(self) -> Penalties:
        return Penalties(self.frequency_penalty, self.presence_penalty, tuple(self.logit_bias.items()))

    def sampling(self, default: Sampling) -> Sampling:
        """Return the request's sampling, with the model's `default` for whatever the request leaves out."""
        temperature = default.temperature if self.temperature is None else self.temperature
        if temperature < _GREEDY_BELOW:
            return Sampling()
        top_k = default.top_k if self.top_k is None else max(self.top_k, 0)
        return Sampling(temperature, default.top_p if self.top_p is None else self.top_p, top_k or None)

    def seed_of(self, choice: int) -> tuple[int, int]:
        return self.seed % 2**64, choice


class CompletionBody(Body):
    prompt: str | list[str] | list[Token] | list[list[Token]]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, given: object) -> object:
        return None if given is False else given


class TextPart(_Part):
    model_config = ConfigDict(extra="ignore")

    type: Literal["text"]
    text: str


class ChatMessage(_Part):
    """A turn. Clients send our replies back as they got them, so fields that no template reads are passed over."""

    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Function(_Part):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(_Part):
    type: Literal["function"]
    function: Function


class NamedSchema(_Part):
    name: str = ""
    description: str = ""
    value: Schema = Field(alias="schema")
    strict: bool = True
    """An answer is held to the schema either way."""


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    @property
    def answer_schema(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.value
        return {"type": "object"} if self.type == "json_object" else None


class ChatBody(Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=2048)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat = ResponseFormat()
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Name | None = None
    chat_template_kwargs: dict[str, TemplateValue] = {}
    """Not OpenAI's, but vLLM and llama.cpp have it."""
    # These ask for what happens anyway, or only name the caller.
    modalities: list[Literal["text"]] = []
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""


def _refusal(error: ValidationError) -> ApiError:
    # Of a union's alternatives, the one that got furthest is the one that was meant.
    first_field = error.errors()[0]["loc"][:1]
    detail = max((each for each in error.errors() if each["loc"][:1] == first_field), key=lambda each: len(each["loc"]))
    path = [part for part in detail["loc"] if isinstance(part, int) or _is_field_name(part)]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")[:200]
    if not detail["loc"]:
        return ApiError(f"The request's body must be a JSON object. {detail['msg']}.")
    if detail["type"] in ("extra_forbidden", "none_required"):
        param = param or str(detail["loc"][-1])[:200]
        return ApiError(f"{param} is not supported here. Leave it out.", param, code="unsupported_parameter")
    if detail["type"] == "literal_error":
        message = f"{param} cannot be {detail['input']!r:.40} here, but only {detail['ctx']['expected']}."
        return ApiError(message, param, code="unsupported_value")
    return ApiError(f"{param}: {detail['msg'].removeprefix('Value error, ')}.", param)


def _is_field_name(part: str) -> bool:
    """Tell a field's name from the name that pydantic gives to one alternative of a union."""
    return part.isidentifier() and part not in ("str", "int", "bool")
