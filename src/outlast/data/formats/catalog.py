"""The dataset formats, and every column that has a meaning in one. Training, `check` and `init` share these tables.

A column with a meaning is honoured or refused. `data.ignore` says that it means something else.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from outlast.data.formats import conversions
from outlast.data.formats.conversions import Fields
from outlast.data.formats.row_errors import UnreadColumn
from outlast.data.formats.turns import is_turns


@dataclass(frozen=True)
class Format:
    required: tuple[str, ...]
    """The fields that tell this format from others."""
    optional: tuple[str, ...] = ()
    convert: Callable[[Fields], Fields] = dict
    """Gives the row as `text`, as `messages`, or as a `prompt` with a `completion` or with `chosen` and `rejected`."""
    is_pair: bool = False

    @property
    def fields(self) -> tuple[str, ...]:
        """All that it reads."""
        return (*self.required, *self.optional, *(() if "text" in self.required else BESIDE))


KWARGS = "chat_template_kwargs"
BESIDE = ("system", "tools", KWARGS, "good")
_QUESTION = ("prompt", "instruction", "question", "query", "input", "context", "history")
_TURNS = ("messages", "conversations")
_ANSWER = ("completion", "response", "output")

# In order of precedence.
FORMATS = {
    "OpenAI preference": Format(
        ("preferred_output", "non_preferred_output"), ("input", "messages"), conversions.openai_pair, is_pair=True
    ),
    "preference": Format(
        ("chosen", "rejected"), (*_QUESTION, *_TURNS, "rejected_response"), conversions.pair, is_pair=True
    ),
    "ms-swift preference": Format(
        ("rejected_response",), (*_QUESTION, *_TURNS, *_ANSWER), conversions.swift_pair, is_pair=True
    ),
    "OpenAI chat": Format(("messages",), _ANSWER, conversions.chat),
    "ShareGPT": Format(("conversations",), _ANSWER, conversions.chat),
    "Gemini": Format(("contents",), ("completions",), conversions.gemini),
    "prompt and completion": Format(("prompt", "completion"), ("response", "history"), conversions.completion),
    "verl": Format(("prompt", "reward_model"), (), conversions.verl),
    "Alpaca": Format(("instruction", "output"), ("input", "context", "history"), conversions.alpaca),
    "text": Format(("text",)),
}

_REPLY = "(responses?|answers?|reply|outputs?|completions?|text|messages?|conversations?)"
# Other tools' names for our fields.
_ALIASES = {
    "chosen": f"chosen_{_REPLY}|{_REPLY}_chosen|response_j",
    "rejected": "rejected_conversations|response_k",
    "rejected_response": f"(rejected|dispreferred)_{_REPLY}|{_REPLY}_rejected",
    "tools": "functions|tool_?config",
    "system": "system_?(prompt|instruction|message)",
}
# Columns that change what a row means, and that nothing here can honour.
_REFUSED = {
    r"(image|img|video|audio)s?(_?(\d+|url|uri|path|file|bytes|base64|file_?name)s?)?|pixel_values": (
        "holds an image, a video or a sound, and only text is trained on"
    ),
    "documents": "holds documents for the chat template, which is not given them (build the prompt with data.format)",
    "(completion|assistant|loss)_masks?": "marks the tokens to learn, and rows are tokenized here from their text",
}
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")
_PART_OF_A_PROMPT = re.compile(
    r"input|context|question|passage|knowledge|schema|choices|options|(choice|option)_?[a-j\d]"
)

REPLY_NAMES = ("answer", "response", "output", "completion", "reply")
ANSWER_NAMES = ("answer", "label", "response", "output", "target", "completion", "summary", "reply")
CLASS_NAMES = ("label_text", "label_name", "category", "class", "intent", "sentiment")
# What corpora keep beside their text.
METADATA = re.compile(
    r"(.*_)?(u?u?id|idx|index|url|source|meta|metadata|date|time|timestamp|dump|path|file|filename|count|license|hash|"
    r"lang|language|split|subset|domain)|unnamed:.*|",
    re.IGNORECASE,
)
# Looser names for the sides of a pair. They make no pair by themselves, but `init` never learns the worse one.
BETTER = re.compile(
    f"(preferred|accepted|liked|winner|winning|good|better|best|positive|pos|correct)(_{_REPLY})?|right_{_REPLY}|"
    f"{_REPLY}_(good|better|positive|preferred)"
)
WORSE = re.compile(
    "(hard_)?(rejected|(dis|non_?|un|less_)preferred|disliked|loser|losing|bad|worse|worst|negative|neg|incorrect|wrong|"
    rf"distractor|hallucinated)(_{_REPLY})?_?\d*|{_REPLY}_(bad|worse|negative|wrong)"
)
_CANDIDATE = re.compile(r"(response|answer|reply|output|completion|summary|candidate|human_ref)_?([a-d]|\d)")
_CANDIDATES = ("responses", "completions", "candidates", "generations")
SEVERAL_ANSWERS = (
    "several answers, and the better may differ from row to row. Save each row with its better answer as chosen, and "
    "a worse one as rejected"
)


def candidate_answers(columns: Collection[str]) -> list[str]:
    """The columns that hold rival answers to one prompt, such as `response_a` and `response_b`."""
    numbered = [name for name in columns if _CANDIDATE.fullmatch(plain_name(name))]
    return numbered if len(numbered) > 1 else [name for name in columns if plain_name(name) in _CANDIDATES]


def is_part_of_prompt(column: str, columns: Iterable[str]) -> bool:
    """Whether the name says that the answer depends on that column. Columns A, B and C are a question's choices."""
    name = plain_name(column)
    if name in ("a", "b", "c", "d", "e"):
        return {"a", "b", "c"} <= set(map(plain_name, columns))
    return bool(_PART_OF_A_PROMPT.fullmatch(name))


def plain_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


@lru_cache(4096)
def field_of(column: str) -> str:
    """Our name for a column."""
    name = plain_name(column)
    return next((ours for ours, pattern in _ALIASES.items() if re.fullmatch(pattern, name)), name)


@lru_cache(4096)
def why_refused(field: str) -> str | None:
    return next((cause for pattern, cause in _REFUSED.items() if re.fullmatch(pattern, field)), None)


def format_of(fields: Fields, mapped: set[str], need_answer: bool) -> str | None:
    """The first format that reads every mapped column and is filled in; failing that, one that the row has names of."""
    formats = {name: form for name, form in FORMATS.items() if mapped <= {*form.fields, "system", "tools"}}
    if not is_turns(fields.get("contents")):  # corpora keep plain text under that name
        formats.pop("Gemini", None)
    if mapped & set(_ANSWER) and not mapped & set(_TURNS) and fields.keys() & {"prompt", "instruction"}:
        formats = {name: form for name, form in formats.items() if form.required[0] not in _TURNS}
    for name, form in formats.items():
        filled = [fields.get(part) is not None for part in form.required]
        # Half a pair is a fault, not an Alpaca row.
        if all(filled) or (form.is_pair and any(filled)):
            return name
    for name, form in formats.items():
        has_prompt = not need_answer and fields.get(form.required[0]) is not None
        if has_prompt or all(part in fields for part in form.required):
            return name
    # The prompt's cell is empty, which is that row's fault and not the file's.
    return next((name for name, form in formats.items() if not need_answer and form.required[0] in fields), None)


def require_read(name: str, fields: Fields, mapped: set[str], columns: Mapping[str, str]) -> None:
    """Refuse a row with a column that its format would pass over, though it has a meaning.

    `columns` are the file's own names for the fields.
    """
    for field, value in fields.items():
        if field in mapped or value in (None, "", [], {}, "[]"):
            continue
        cause = why_refused(field) or _why_not_passed_over(name, field, fields, mapped, columns)
        if cause:
            raise UnreadColumn(columns[field], cause)


def _why_not_passed_over(
    name: str, field: str, fields: Fields, mapped: set[str], columns: Mapping[str, str]
) -> str | None:
    value = fields[field]
    if name == "text":
        if "text" not in mapped and field in (*REPLY_NAMES, "label", "labels", "target", "kto_tag"):
            return f"is an answer beside text (to learn it, set data.columns: {{prompt: text, completion: {field}}})"
        return None
    if mapped - set(BESIDE):  # the job says which columns are the prompt and the answer
        return None
    if field in _WEIGHTS and str(value) not in ("1", "1.0"):
        return "weighs the row, and every row has the same weight here (remove the rows that are not to be learned)"
    asked = "prompt" if fields.get("prompt") else "instruction"
    if asked not in FORMATS[name].fields or not is_part_of_prompt(field, fields) or _is_in_prompt(field, asked, fields):
        return None
    parts = [it for it in columns if is_part_of_prompt(it, fields) and not _is_in_prompt(it, asked, fields)]
    added = "".join(f"\\n\\n{columns[it]}: {{{columns[it]}}}" for it in parts)
    return f'is not in the prompt (to add it, set data.format: {{{asked}: "{{{asked}}}{added}"}})'


def _is_in_prompt(field: str, asked: str, fields: Fields) -> bool:
    """Whether the model sees that text, or list of texts, where the field `asked` holds the prompt."""
    read = (asked,) if asked == "prompt" else (asked, "input", "context")
    if field in read or not isinstance(fields.get(asked), str) or is_turns(fields[asked]):
        return True
    prompt = "\n".join(str(fields.get(part) or "") for part in read)
    texts = fields[field] if isinstance(fields[field], list) else [fields[field]]
    return all(text.strip() in prompt for text in texts if isinstance(text, str))


def fields_of(names: Iterable[str]) -> set[str]:
    """All that these formats read."""
    return {field for name in names for field in FORMATS[name].fields}
