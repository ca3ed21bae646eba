"""Writing a chat template in Go's template language, for versions of Ollama that do not render a GGUF's Jinja.

The template walks through the messages, and before each item prints the gap that a `TurnTable` has for it. Its
variable `$last` holds the kind of the previous item, and `$id` and `$nextId` the ids of the tool calls around a gap.
"""

import re
from os.path import commonprefix

from outlast.exports.formats.gguf.go_routines import action, go_string, routine_definitions
from outlast.exports.formats.gguf.turn_table import (
    NEXT_CALL_ID_SLOT,
    PREVIOUS_CALL_ID_SLOT,
    SLOTS,
    SYSTEM_SLOT,
    TOOLS_SLOT,
    GapContext,
    ItemKind,
    TurnTable,
)
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.chat.response_parser import ReasoningMarks

# No template has this name, so Ollama answers with an error that quotes it.
_REFUSAL = '{{ template "Ollama cannot give this conversation the prompt of training: use llama-server" . }}'
# The Go expression for each field of `GapContext`, in the order of the fields.
_CONTEXT_CONDITIONS = ("$system", "$.Tools", "and $.IsThinkSet (not $.Think)", "$recent")
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


def go_template(table: TurnTable, form: PromptForm, reasoning_marks: ReasoningMarks, automatic_bos: str) -> str:
    """Return a Go template that gives the prompts of training, and fails for a conversation that the table lacks.

    `automatic_bos` is the BOS token if Ollama's tokenizer adds one by itself, so that the template can omit it.
    """
    body = _TemplateWriter(table, form, reasoning_marks, automatic_bos).body()
    template = "\n".join([*routine_definitions(body, table.tool_list_style), body])
    # A minus sign makes each line's first action swallow the line break before it.
    return re.sub(r"\n\s*\{\{", "\n{{-", template).strip()


class _TemplateWriter:
    """Writes the body of the template. Every method returns Go template code, as one string or as lines."""

    def __init__(self, table: TurnTable, form: PromptForm, reasoning_marks: ReasoningMarks, automatic_bos: str) -> None:
        self._table = table
        self._form = form
        self._reasoning_marks = reasoning_marks
        self._automatic_bos = automatic_bos

    def body(self) -> str:
        """Return the loop over the messages, and the text that opens the model's turn after them."""
        lines = [
            action(f"$system := or .System {go_string(self._form.system)}"),
            '{{ $last := "start" }}{{ $id := "" }}{{ $nextId := "" }}{{ $recent := false }}{{ $question := 0 }}',
            '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $question = $i }}{{ end }}{{ end }}',
            "{{ range $i, $_ := .Messages }}{{ $recent = ge $i $question }}",
            *self._parser_hints(),
            '{{ if eq .Role "user" }}',
            *self._user_turn(),
            '{{ else if eq .Role "assistant" }}',
            *self._assistant_turn(),
            '{{ else if eq .Role "tool" }}',
            *self._tool_turn(),
            "{{ end }}{{ end }}",
            '{{ $recent = true }}{{ if ne $last "prefill" }}',
            self._gap_before("end"),
            "{{ end }}",
        ]
        return "\n".join(lines)

    def _parser_hints(self) -> list[str]:
        """Return branches that never run, from which Ollama learns the tags around reasoning and before a tool call.

        Ollama finds those tags by looking at the template's text next to `.Thinking` and `.ToolCalls`.
        """
        hints = []
        opening = self._reasoning_marks.opening
        closing = self._reasoning_marks.closing
        if self._table.has_reasoning(closing) and _is_safe_as_text(opening) and _is_safe_as_text(closing):
            hints.append("{{ if false }}" + opening + "{{ .Thinking }}" + closing + "{{ end }}")
        if self._table.supports_tools:
            hints.append("{{ if and false .ToolCalls }}" + self._tool_call_tag() + "{{ .Content }}{{ end }}")
        return hints

    def _tool_call_tag(self) -> str:
        """Return what the model writes before a tool call's JSON, or "", with which Ollama looks for the JSON itself.

        That is the gap between a question and a call, less the part that the prompt supplies and any empty reasoning.
        """
        context = GapContext(has_system=False, has_tools=True, thinking_is_off=False, is_recent=True)
        before_json = self._table.gaps.get(("question", "name"), {}).get(context, "").partition("{")[0]
        prompt_ending = self._table.gaps["question", "end"].get(context, "")
        shared = commonprefix([prompt_ending, before_json])  # noqa: RUF071 (these are not paths)
        start = len(prompt_ending)
        if shared not in (prompt_ending, before_json):
            start = len(_UNFINISHED_TAG.sub("", shared))  # the two may part in the middle of a tag
        tag = before_json[start:].rpartition(self._reasoning_marks.closing)[2].strip()
        return tag if _is_safe_as_text(tag) else ""

    def _user_turn(self) -> list[str]:
        lines = ["{{ $text := .Content }}"]
        if self._form.pieces != PromptForm().pieces:
            lines.append(self._apply_prompt_form())
        lines.append(self._item("question", self._print_message("user", "$text")))
        return lines

    def _apply_prompt_form(self) -> str:
        """Return code that puts the job's `data.format` around `$text`, unless the text already begins and ends so."""
        prefix = self._form.pieces[0]
        suffix = self._form.pieces[-1]
        prefix_bytes = len(prefix.encode())
        suffix_bytes = len(suffix.encode())
        is_long_enough = f"(ge (len $text) {prefix_bytes + suffix_bytes})"
        has_prefix = f"(eq (slice $text 0 {prefix_bytes}) {go_string(prefix)})"
        has_suffix = f"(eq (slice $text (len (slice $text {suffix_bytes}))) {go_string(suffix)})"
        formatted = " $text ".join(map(go_string, self._form.pieces))
        condition = f"not (and {is_long_enough} {has_prefix} {has_suffix})"
        return action(f"if {condition}") + action(f"$text = print {formatted}") + "{{ end }}"

    def _assistant_turn(self) -> list[str]:
        """Return code for a turn that calls tools, for a last turn that the model must continue, and for an answer."""
        content = self._print_message("assistant", ".Content")
        thought = self._optional_item("thought", ".Thinking", "{{ .Thinking }}")
        tool_calls = [_REFUSAL]
        if self._table.supports_tools:
            tool_calls = [
                *thought,
                *self._optional_item("remark", ".Content", content),
                "{{ range .ToolCalls }}{{ $nextId = .ID }}",
                self._item("name", "{{ .Function.Name }}"),
                "{{ $id = .ID }}",
                self._item("arguments", '{{ template "object" (print .Function.Arguments) }}'),
                "{{ end }}",
            ]
        return [
            "{{ if .ToolCalls }}",
            *tool_calls,
            "{{ else if eq (len (slice $.Messages $i)) 1 }}",
            self._gap_before("end"),
            '{{ .Content }}{{ $last = "prefill" }}',
            "{{ else }}",
            *thought,
            self._item("answer", content),
            "{{ end }}",
        ]

    def _tool_turn(self) -> list[str]:
        if not self._table.supports_tools:
            return [_REFUSAL]
        result = self._item("result", self._print_message("tool", ".Content"))
        return ["{{ $nextId = .ToolCallID }}", result, "{{ $id = .ToolCallID }}"]

    def _optional_item(self, kind: ItemKind, field: str, print_item: str) -> list[str]:
        """Return code that prints an item if the message's `field` is set, in those turns where the chat template does.

        Many templates show reasoning only after the last question. For an item that is never shown there is no code.
        """
        shown_when_recent = set()
        for (_, after), texts in self._table.gaps.items():
            if after == kind:
                shown_when_recent |= {context.is_recent for context in texts}
        if not shown_when_recent:
            return []
        if shown_when_recent == {True}:
            condition = f"and {field} (eq $recent true)"
        elif shown_when_recent == {False}:
            condition = f"and {field} (eq $recent false)"
        else:
            condition = field
        return [action(f"if {condition}") + self._item(kind, print_item) + "{{ end }}"]

    def _item(self, kind: ItemKind, print_item: str) -> str:
        """Return code that prints the gap before an item, then runs `print_item`, and notes the item's kind."""
        return self._gap_before(kind) + "\n" + print_item + action(f'$last = "{kind}"')

    def _gap_before(self, kind: ItemKind) -> str:
        """Return code that prints the gap between the previous item and one of this kind, or fails if there is none."""
        code = ""
        for (before, after), texts in self._table.gaps.items():
            if after == kind:
                keyword = "else if" if code else "if"
                code += action(f'{keyword} eq $last "{before}"')
                code += self._choose_gap(texts, is_first=before == "start") + "\n"
        if not code:
            return _REFUSAL
        return code + "{{ else }}" + _REFUSAL + "{{ end }}"

    def _choose_gap(self, texts: dict[GapContext, str], is_first: bool, field_index: int = 0) -> str:
        """Return nested conditions that print the gap's text for the conversation's context.

        The fields of `GapContext` from `field_index` on are tested in turn, but only those that the text depends on.
        """
        if len(set(texts.values())) == 1:
            text = next(iter(texts.values()))
            return self._print_first_gap(text) if is_first else self._print_gap(text)
        branches = []
        for value in (True, False):
            matching = {context: text for context, text in texts.items() if context[field_index] == value}
            if matching:
                branches.append(self._choose_gap(matching, is_first, field_index + 1))
        if len(set(branches)) == 1:
            return branches[0]
        if_true, if_false = branches
        return action(f"if {_CONTEXT_CONDITIONS[field_index]}") + if_true + "{{ else }}" + if_false + "{{ end }}"

    def _print_first_gap(self, gap: str) -> str:
        """Return code that prints a prompt's opening. With no system turn, a system prompt joins the first question."""
        code = self._print_gap(gap.removeprefix(self._automatic_bos))
        if not self._table.supports_system:
            code += '{{ with $system }}{{ . }}{{ "\\n\\n" }}{{ end }}'
        return code

    def _print_gap(self, gap: str) -> str:
        """Return code that prints a gap's text, with its slots filled in from the conversation."""
        slot_code = {
            SYSTEM_SLOT: self._print_message("system", "$system"),
            TOOLS_SLOT: '{{ template "tools" $.Tools }}',
            PREVIOUS_CALL_ID_SLOT: "{{ $id }}",
            NEXT_CALL_ID_SLOT: "{{ $nextId }}",
        }
        pieces = re.split(f"({'|'.join(SLOTS)})", gap)
        return "".join(slot_code.get(piece) or action(go_string(piece)) for piece in pieces if piece)

    def _print_message(self, role: str, expression: str) -> str:
        """Return code that prints a Go expression's text, trimmed or escaped as the chat template does for the role."""
        spelling = self._table.spellings[role]
        if spelling == "as it is":
            return action(expression)
        return action(f'template "{spelling}" {expression}')


def _is_safe_as_text(tag: str) -> bool:
    """Return whether a tag can stand unquoted in a Go template that is itself quoted in a Modelfile."""
    return tag.isprintable() and not re.search(r'[{}"]', tag)
