"""The dataset formats, and every column that has a meaning in one. Training, `check` and `init` share these tables.

A column is a name in the user's file, and a field is our name for what it holds. A column that has a meaning is either
honoured or refused, unless `data.ignore` says that it means something else.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from outlast.data.formats import conversions
from outlast.data.formats.conversions import ANSWER_FIELDS, TURNS_FIELDS, Fields
from outlast.data.formats.row_errors import UnreadColumn
from outlast.data.formats.turns import is_turns

TEMPLATE_KWARGS = "chat_template_kwargs"
SHARED_FIELDS = ("system", "tools", TEMPLATE_KWARGS, "good")
"""The fields that every dataset format but running text may have."""


@dataclass(frozen=True)
class DatasetFormat:
    """One way in which datasets lay out a row, such as Alpaca's or ShareGPT's."""

    required: tuple[str, ...]
    """The fields that tell this format from the others."""
    optional: tuple[str, ...] = ()
    convert: Callable[[Fields], Fields] = dict
    """Gives the row as `text`, as `messages`, or as a `prompt` with a `completion` or with `chosen` and `rejected`."""
    is_pair: bool = False

    @property
    def fields(self) -> tuple[str, ...]:
        """All the fields that the format reads."""
        shared = () if "text" in self.required else SHARED_FIELDS
        return (*self.required, *self.optional, *shared)


class MappedRow(NamedTuple):
    """A row whose columns have been renamed to our fields."""

    fields: Fields
    from_settings: set[str]
    """The fields that `data.columns` or `data.format` gave."""
    column_names: dict[str, str]
    """The file's own name for each of the other fields."""


_PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "input", "context", "history")

# In order of precedence.
DATASET_FORMATS = {
    "OpenAI preference": DatasetFormat(
        required=("preferred_output", "non_preferred_output"),
        optional=("input", "messages"),
        convert=conversions.from_openai_preference,
        is_pair=True,
    ),
    "preference": DatasetFormat(
        required=("chosen", "rejected"),
        optional=(*_PROMPT_FIELDS, *TURNS_FIELDS, "rejected_response"),
        convert=conversions.from_preference,
        is_pair=True,
    ),
    "ms-swift preference": DatasetFormat(
        required=("rejected_response",),
        optional=(*_PROMPT_FIELDS, *TURNS_FIELDS, *ANSWER_FIELDS),
        convert=conversions.from_swift_preference,
        is_pair=True,
    ),
    "OpenAI chat": DatasetFormat(("messages",), ANSWER_FIELDS, conversions.from_chat),
    "ShareGPT": DatasetFormat(("conversations",), ANSWER_FIELDS, conversions.from_chat),
    "Gemini": DatasetFormat(("contents",), ("completions",), conversions.from_gemini),
    "prompt and completion": DatasetFormat(
        ("prompt", "completion"), ("response", "history"), conversions.from_prompt_and_completion
    ),
    "verl": DatasetFormat(("prompt", "reward_model"), (), conversions.from_verl),
    "Alpaca": DatasetFormat(("instruction", "output"), ("input", "context", "history"), conversions.from_alpaca),
    "text": DatasetFormat(("text",)),
}

_REPLY = "(responses?|answers?|reply|outputs?|completions?|text|messages?|conversations?)"
# For some of our fields, a pattern of other tools' names.
_ALIASES = {
    "chosen": f"chosen_{_REPLY}|{_REPLY}_chosen|response_j",
    "rejected": "rejected_conversations|response_k",
    "rejected_response": f"(rejected|dispreferred)_{_REPLY}|{_REPLY}_rejected",
    "tools": "functions|tool_?config",
    "system": "system_?(prompt|instruction|message)",
}
# Columns that change what a row means, and that nothing here can honour, each with the reason.
_UNSUPPORTED = {
    r"(image|img|video|audio)s?(_?(\d+|url|uri|path|file|bytes|base64|file_?name)s?)?|pixel_values": (
        "holds an image, a video or a sound, and only text is trained on"
    ),
    "documents": "holds documents for the chat template, which is not given them (build the prompt with data.format)",
    "(completion|assistant|loss)_masks?": "marks the tokens to learn, and rows are tokenized here from their text",
}
_WEIGHT_NAMES = ("weight", "sample_weight", "loss_weight", "loss_scale")
_PART_OF_A_PROMPT = re.compile(
    r"input|context|question|passage|knowledge|schema|choices|options|(choice|option)_?[a-j\d]"
)

REPLY_NAMES = ("answer", "response", "output", "completion", "reply")
ANSWER_NAMES = ("answer", "label", "response", "output", "target", "completion", "summary", "reply")
CLASS_NAMES = ("label_text", "label_name", "category", "class", "intent", "sentiment")
# The columns that corpora keep beside their text.
METADATA_NAME = re.compile(
    r"(.*_)?(u?u?id|idx|index|url|source|meta|metadata|date|time|timestamp|dump|path|file|filename|count|license|hash|"
    r"lang|language|split|subset|domain)|unnamed:.*|",
    re.IGNORECASE,
)
# Looser names for the sides of a pair. They make no pair by themselves, but `init` never learns the worse side.
BETTER_ANSWER_NAME = re.compile(
    f"(preferred|accepted|liked|winner|winning|good|better|best|positive|pos|correct)(_{_REPLY})?|right_{_REPLY}|"
    f"{_REPLY}_(good|better|positive|preferred)"
)
WORSE_ANSWER_NAME = re.compile(
    "(hard_)?(rejected|(dis|non_?|un|less_)preferred|disliked|loser|losing|bad|worse|worst|negative|neg|incorrect|wrong|"
    rf"distractor|hallucinated)(_{_REPLY})?_?\d*|{_REPLY}_(bad|worse|negative|wrong)"
)
_NUMBERED_ANSWER = re.compile(r"(response|answer|reply|output|completion|summary|candidate|human_ref)_?([a-d]|\d)")
_ANSWER_LISTS = ("responses", "completions", "candidates", "generations")
SEVERAL_ANSWERS = (
    "several answers, and the better may differ from row to row. Save each row with its better answer as chosen, and "
    "a worse one as rejected"
)


def normalized_name(column: str) -> str:
    """Return a column's name in lowercase, with underscores for its spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


@lru_cache(4096)
def field_of(column: str) -> str:
    """Return our name for a column: the field that it is another tool's name for, or else its normalized name."""
    name = normalized_name(column)
    for field, aliases in _ALIASES.items():
        if re.fullmatch(aliases, name):
            return field
    return name


@lru_cache(4096)
def why_unsupported(field: str) -> str | None:
    """Return why a row with this field cannot be trained on, as with `image`, or None if it can be."""
    for pattern, cause in _UNSUPPORTED.items():
        if re.fullmatch(pattern, field):
            return cause
    return None


def candidate_answers(columns: Collection[str]) -> list[str]:
    """Return the columns that hold rival answers to one prompt, such as `response_a` and `response_b`."""
    numbered = [name for name in columns if _NUMBERED_ANSWER.fullmatch(normalized_name(name))]
    if len(numbered) > 1:
        return numbered
    return [name for name in columns if normalized_name(name) in _ANSWER_LISTS]


def is_part_of_prompt(column: str, all_columns: Iterable[str]) -> bool:
    """Return whether a column's name says that the answer depends on it, as `context` and `choices` do.

    A single letter counts where the row has the columns A, B and C, which are a question's choices.
    """
    name = normalized_name(column)
    if name in ("a", "b", "c", "d", "e"):
        return {"a", "b", "c"} <= set(map(normalized_name, all_columns))
    return bool(_PART_OF_A_PROMPT.fullmatch(name))


def fields_read_by(format_names: Iterable[str]) -> set[str]:
    """Return every field that any of these dataset formats reads."""
    return {field for name in format_names for field in DATASET_FORMATS[name].fields}


def detect_format(row: MappedRow, need_answer: bool) -> str | None:
    """Return the name of the row's dataset format, or None if it fits none.

    The first format whose required fields all have values wins. Failing that, a format is taken whose fields the row
    at least has the names of, so that the error is about the empty cell. Unless `need_answer`, a prompt is enough.
    """
    fields = row.fields
    candidates = _possible_formats(row)
    for name, candidate in candidates.items():
        has_value = [fields.get(field) is not None for field in candidate.required]
        # Half a pair is a faulty pair, not an Alpaca row.
        if all(has_value) or (candidate.is_pair and any(has_value)):
            return name
    for name, candidate in candidates.items():
        is_prompt_enough = not need_answer and fields.get(candidate.required[0]) is not None
        if is_prompt_enough or all(field in fields for field in candidate.required):
            return name
    if not need_answer:
        # The prompt's cell is empty, which is that row's fault and not the file's.
        for name, candidate in candidates.items():
            if candidate.required[0] in fields:
                return name
    return None


def _possible_formats(row: MappedRow) -> dict[str, DatasetFormat]:
    """Return the dataset formats that would read every field which the job's settings give the row."""
    mapped = row.from_settings
    formats = {
        name: candidate
        for name, candidate in DATASET_FORMATS.items()
        if mapped <= {*candidate.fields, "system", "tools"}
    }
    if not is_turns(row.fields.get("contents")):  # corpora keep plain text under that name
        formats.pop("Gemini", None)
    # Where the job names the answer and the row has a prompt, a conversation beside them is not what is to be learned.
    job_names_only_answer = bool(mapped & set(ANSWER_FIELDS)) and not mapped & set(TURNS_FIELDS)
    if job_names_only_answer and row.fields.keys() & {"prompt", "instruction"}:
        return {name: candidate for name, candidate in formats.items() if candidate.required[0] not in TURNS_FIELDS}
    return formats


def refuse_unread_columns(format_name: str, row: MappedRow) -> None:
    """Raise `UnreadColumn` if the row has a column with a meaning, which its dataset format would pass over."""
    for field, value in row.fields.items():
        if field in row.from_settings or value in (None, "", [], {}, "[]"):
            continue
        cause = why_unsupported(field) or _why_field_matters(field, format_name, row)
        if cause:
            raise UnreadColumn(row.column_names[field], cause)


def _why_field_matters(field: str, format_name: str, row: MappedRow) -> str | None:
    """Return why a field must not be passed over in silence, with the setting that uses it. None if it may be."""
    if format_name == "text":
        is_answer = field in (*REPLY_NAMES, "label", "labels", "target", "kto_tag")
        if is_answer and "text" not in row.from_settings:
            return f"is an answer beside text (to learn it, set data.columns: {{prompt: text, completion: {field}}})"
        return None
    if row.from_settings - set(SHARED_FIELDS):  # the job says which columns are the prompt and the answer
        return None
    if field in _WEIGHT_NAMES and str(row.fields[field]) not in ("1", "1.0"):
        return "weighs the row, and every row has the same weight here (remove the rows that are not to be learned)"

    prompt_field = "prompt" if row.fields.get("prompt") else "instruction"
    if prompt_field not in DATASET_FORMATS[format_name].fields:
        return None
    if not _is_missing_from_prompt(field, prompt_field, row.fields):
        return None
    additions = "".join(
        f"\\n\\n{column}: {{{column}}}"
        for other_field, column in row.column_names.items()
        if _is_missing_from_prompt(other_field, prompt_field, row.fields)
    )
    return f'is not in the prompt (to add it, set data.format: {{{prompt_field}: "{{{prompt_field}}}{additions}"}})'


def _is_missing_from_prompt(field: str, prompt_field: str, fields: Fields) -> bool:
    """Return whether a field's name says that it belongs in the prompt, and yet the model would not see its text."""
    if not is_part_of_prompt(field, fields):
        return False
    joined_fields = (prompt_field,) if prompt_field == "prompt" else (prompt_field, "input", "context")
    question = fields.get(prompt_field)
    if field in joined_fields or not isinstance(question, str) or is_turns(question):
        return False
    prompt = "\n".join(str(fields.get(name) or "") for name in joined_fields)
    value = fields[field]
    texts = value if isinstance(value, list) else [value]
    return any(text.strip() not in prompt for text in texts if isinstance(text, str))
