"""The chat template in Go's language, for an Ollama that does not render the file's Jinja.

Ollama gives a template no functions for strings but `slice`, `len` and `print`, so the rest is written here.
"""

import json
import re
from collections.abc import Sequence

from outlast.exports.formats.gguf.turn_table import LAST_ID, NEXT_ID, SLOTS, SYSTEM, TOOLS, Case, Kind, TurnTable
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.chat.response_parser import Marks

# No template has this name, so Ollama answers with an error that quotes it.
_REFUSAL = '{{ template "Ollama cannot give this conversation the prompt of training: use llama-server" . }}'
_CONDITIONS = ("$system", "$.Tools", "and $.IsThinkSet (not $.Think)", "$recent")

_SPACE = r'" " "\n" "\t" "\r" "\f" "\v"'
_ROUTINES = {
    "left-trimmed": """
        {{ if and . (eq (slice . 0 1) SPACE) }}{{ template "left-trimmed" (slice . 1) }}{{ else }}{{ . }}{{ end }}""",
    "right-trimmed": """
        {{ if . }}{{ $last := len (slice . 1) }}
            {{ if eq (slice . $last) SPACE }}{{ template "right-trimmed" (slice . 0 $last) }}{{ else }}{{ . }}{{ end }}
        {{ end }}""",
    "trimmed": """
        {{ if and . (eq (slice . 0 1) SPACE) }}{{ template "trimmed" (slice . 1) }}
        {{ else }}{{ template "right-trimmed" . }}{{ end }}""",
    "json": """
        {{ $rest := json . }}{{ $rest = slice $rest 1 (len (slice $rest 1)) }}{{ $quoted := true }}{{ $step := "" }}
        RESPELL""",
    "object": """{{ $rest := . }}{{ $quoted := false }}{{ $step := "" }}RESPELL""",
    "indented object": """{{ $rest := . }}{{ $quoted := false }}{{ $step := STEP }}RESPELL""",
}
# From Go's JSON to Python's, byte by byte: with spaces or indents, and with <, > and & as themselves.
_RESPELL = r"""
    {{ $line := "\n" }}
    {{ range len $rest }}{{ if $rest }}
        {{ $byte := slice $rest 0 1 }}{{ $rest = slice $rest 1 }}
        {{ if eq $byte "\\" }}
            {{ $code := "" }}{{ if ge (len $rest) 5 }}{{ $code = slice $rest 0 5 }}{{ end }}
            {{ if eq $code "u003c" "u003e" "u0026" "u2028" "u2029" }}
                {{ if eq $code "u003c" }}{{ "<" }}{{ else if eq $code "u003e" }}{{ ">" }}
                {{ else if eq $code "u0026" }}{{ "&" }}{{ else if eq $code "u2028" }}{{ "\u2028" }}
                {{ else }}{{ "\u2029" }}{{ end }}
                {{ $rest = slice $rest 5 }}
            {{ else }}{{ $byte }}{{ slice $rest 0 1 }}{{ $rest = slice $rest 1 }}{{ end }}
        {{ else if eq $byte "\u0022" }}{{ $byte }}{{ $quoted = not $quoted }}
        {{ else if $quoted }}{{ $byte }}
        {{ else if eq $byte ":" }}{{ ": " }}
        {{ else if eq $byte "," }}{{ "," }}{{ if $step }}{{ $line }}{{ else }}{{ " " }}{{ end }}
        {{ else if and $step (eq $byte "{" "[") }}{{ $byte }}
            {{ if eq (slice $rest 0 1) "}" "]" }}{{ slice $rest 0 1 }}{{ $rest = slice $rest 1 }}
            {{ else }}{{ $line = print $line $step }}{{ $line }}{{ end }}
        {{ else if and $step (eq $byte "}" "]") }}
            {{ $line = slice $line 0 (len (slice $line (len $step))) }}{{ $line }}{{ $byte }}
        {{ else }}{{ $byte }}{{ end }}
    {{ end }}{{ end }}"""
# Ollama forgets the order of a tool's keys. This is the usual one: the required properties first, and `required` last.
_TOOL = r"""
    {{ $schema := .Function.Parameters }}
    {{ $listed := "" }}
    {{ range $required := $schema.Required }}{{ range $name, $it := $schema.Properties }}
        {{ if eq $name $required }}{{ $listed = print $listed "," (json $name) ":" (json $it) }}{{ end }}
    {{ end }}{{ end }}
    {{ range $name, $it := $schema.Properties }}{{ $optional := true }}
        {{ range $schema.Required }}{{ if eq . $name }}{{ $optional = false }}{{ end }}{{ end }}
        {{ if $optional }}{{ $listed = print $listed "," (json $name) ":" (json $it) }}{{ end }}
    {{ end }}
    {{ if $listed }}{{ $listed = slice $listed 1 }}{{ end }}
    {{ $tool := printf `{"type":%s,"properties":{%s}` (json $schema.Type) $listed }}
    {{ if ne (json $schema.Required) "null" }}{{ $tool = print $tool `,"required":` (json $schema.Required) }}{{ end }}
    {{ if $schema.Defs }}{{ $tool = print $tool `,"$defs":` (json $schema.Defs) }}{{ end }}
    {{ $about := "" }}{{ with .Function.Description }}{{ $about = print `"description":` (json .) "," }}{{ end }}
    {{ $tool = printf `{"name":%s,%s"parameters":%s}}` (json .Function.Name) $about $tool }}"""


def go_template(table: TurnTable, form: PromptForm, marks: Marks, bos: str) -> str:
    """`bos` is what Ollama's tokenizer puts first by itself."""
    return _Writer(table, form, marks, bos).template()


class _Writer:
    def __init__(self, table: TurnTable, form: PromptForm, marks: Marks, bos: str) -> None:
        self._table = table
        self._form = form
        self._marks = marks
        self._bos = bos

    def template(self) -> str:
        lines = [
            f"{{{{ $system := or .System {_string(self._form.system)} }}}}",
            '{{ $last := "start" }}{{ $id := "" }}{{ $nextId := "" }}{{ $recent := false }}{{ $question := 0 }}',
            '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $question = $i }}{{ end }}{{ end }}',
            "{{ range $i, $_ := .Messages }}{{ $recent = ge $i $question }}",
            *self._tags(),
            '{{ if eq .Role "user" }}',
            *self._question(),
            '{{ else if eq .Role "assistant" }}',
            *self._reply(),
            '{{ else if eq .Role "tool" }}',
            *self._result(),
            "{{ end }}{{ end }}",
            '{{ $recent = true }}{{ if ne $last "prefill" }}',
            self._gap("end"),
            "{{ end }}",
        ]
        body = "\n".join(lines)
        # Each line's first action swallows the line break before it.
        return re.sub(r"\n\s*\{\{", "\n{{-", "\n".join([*self._routines(body), body])).strip()

    def _tags(self) -> list[str]:
        """Ollama finds the marks of reasoning and of calls in the text around these fields. None is ever printed."""
        tags = []
        marks = (self._marks.opening, self._marks.closing)
        if self._table.knows_reasoning(self._marks.closing) and all(map(_is_plain, marks)):
            tags.append(f"{{{{ if false }}}}{marks[0]}{{{{ .Thinking }}}}{marks[1]}{{{{ end }}}}")
        if self._table.has_tools:
            tags.append(f"{{{{ if and false .ToolCalls }}}}{self._call_tag()}{{{{ .Content }}}}{{{{ end }}}}")
        return tags

    def _call_tag(self) -> str:
        """What the model writes before a call's JSON. Without one, Ollama looks for the JSON itself."""
        case = Case(has_system=False, has_tools=True, stops_thinking=False, is_recent=True)
        before_call = self._table.gaps.get(("question", "name"), {}).get(case, "").partition("{")[0]
        prompt = self._table.gaps["question", "end"].get(case, "")
        shared = next((n for n, pair in enumerate(zip(prompt, before_call, strict=False)) if pair[0] != pair[1]), None)
        start = len(prompt) if shared is None else len(re.sub(r"[<\[][^<>\[\]\s]*\Z", "", prompt[:shared]))
        tag = before_call[start:].rpartition(self._marks.closing)[2].strip()
        return tag if _is_plain(tag) else ""

    def _question(self) -> list[str]:
        lines = ["{{ $text := .Content }}"]
        if self._form.pieces != PromptForm().pieces:
            start, end = self._form.pieces[0], self._form.pieces[-1]
            first, last = len(start.encode()), len(end.encode())
            fits = f"and (ge (len $text) {first + last}) (eq (slice $text 0 {first}) {_string(start)})"
            fits += f" (eq (slice $text (len (slice $text {last}))) {_string(end)})"
            filled = " $text ".join(map(_string, self._form.pieces))
            lines.append(f"{{{{ if not ({fits}) }}}}{{{{ $text = print {filled} }}}}{{{{ end }}}}")
        return [*lines, self._item("question", self._spelt("user", "$text"))]

    def _reply(self) -> list[str]:
        content = self._spelt("assistant", ".Content")
        thought = self._optional("thought", ".Thinking", "{{ .Thinking }}")
        lines = ["{{ if .ToolCalls }}"]
        if self._table.has_tools:
            lines += [thought, self._optional("remark", ".Content", content)]
            lines += ["{{ range .ToolCalls }}{{ $nextId = .ID }}", self._item("name", "{{ .Function.Name }}")]
            lines += ["{{ $id = .ID }}", self._item("arguments", '{{ template "object" (print .Function.Arguments) }}')]
            lines += ["{{ end }}"]
        else:
            lines += [_REFUSAL]
        # A conversation that ends in a reply is continued.
        lines += ["{{ else if eq (len (slice $.Messages $i)) 1 }}", self._gap("end")]
        lines += ['{{ .Content }}{{ $last = "prefill" }}']
        return [
            *filter(None, lines),
            "{{ else }}",
            *filter(None, [thought]),
            self._item("answer", content),
            "{{ end }}",
        ]

    def _result(self) -> list[str]:
        if not self._table.has_tools:
            return [_REFUSAL]
        item = self._item("result", self._spelt("tool", ".Content"))
        return ["{{ $nextId = .ToolCallID }}", item, "{{ $id = .ToolCallID }}"]

    def _optional(self, kind: Kind, field: str, text: str) -> str:
        """An item that the template shows only in some turns, or in none."""
        shown = {case.is_recent for (_, it), texts in self._table.gaps.items() if it == kind for case in texts}
        if not shown:
            return ""
        condition = field if len(shown) == 2 else f"and {field} (eq $recent {json.dumps(shown.pop())})"
        return f"{{{{ if {condition} }}}}{self._item(kind, text)}{{{{ end }}}}"

    def _item(self, kind: Kind, text: str) -> str:
        return f'{self._gap(kind)}\n{text}{{{{ $last = "{kind}" }}}}'

    def _gap(self, kind: Kind) -> str:
        """The text before an item of this kind, whichever came before it."""
        cases = [
            f'if eq $last "{before}" }}}}{self._chosen(texts, before == "start")}\n{{{{ else '
            for (before, after), texts in self._table.gaps.items()
            if after == kind
        ]
        return f"{{{{ {''.join(cases)}}}}}{_REFUSAL}{{{{ end }}}}" if cases else _REFUSAL

    def _chosen(self, texts: dict[Case, str], is_first: bool, field: int = 0) -> str:
        """Asks only for the fields of a case on which the text depends."""
        if len(set(texts.values())) == 1:
            text = next(iter(texts.values()))
            if is_first and not self._table.has_system:  # it goes before the first question
                return self._printed(text.removeprefix(self._bos)) + '{{ with $system }}{{ . }}{{ "\\n\\n" }}{{ end }}'
            return self._printed(text.removeprefix(self._bos) if is_first else text)
        sides = [{case: text for case, text in texts.items() if case[field] == value} for value in (True, False)]
        branches = list(dict.fromkeys(self._chosen(side, is_first, field + 1) for side in sides if side))
        if len(branches) == 1:
            return branches[0]
        return f"{{{{ if {_CONDITIONS[field]} }}}}{branches[0]}{{{{ else }}}}{branches[1]}{{{{ end }}}}"

    def _printed(self, gap: str) -> str:
        slots = {
            SYSTEM: self._spelt("system", "$system"),
            TOOLS: '{{ template "tools" $.Tools }}',
            LAST_ID: "{{ $id }}",
            NEXT_ID: "{{ $nextId }}",
        }
        parts = re.split(f"({'|'.join(SLOTS)})", gap)
        return "".join(slots.get(part) or f"{{{{ {_string(part)} }}}}" for part in parts if part)

    def _spelt(self, role: str, value: str) -> str:
        spelling = self._table.spellings[role]
        return f"{{{{ {value} }}}}" if spelling == "as it is" else f'{{{{ template "{spelling}" {value} }}}}'

    def _routines(self, body: str) -> Sequence[str]:
        """The definitions that the body calls, and those that they call."""
        sources = {name: it.replace("SPACE", _SPACE).replace("RESPELL", _RESPELL) for name, it in _ROUTINES.items()}
        if form := self._table.tool_list:
            step = _string(" " * (form.indent or 0))
            sources["indented object"] = sources["indented object"].replace("STEP", step)
            tool = '(printf `{"type":"function","function":%s}` $tool)' if form.is_wrapped else "$tool"
            separator = f"{{{{ if $i }}}}{{{{ {_string(form.separator)} }}}}{{{{ end }}}}"
            call = f'{{{{ template "{"indented object" if form.indent else "object"}" {tool} }}}}'
            sources["tools"] = f"{{{{ range $i, $_ := . }}}}{separator}{_TOOL}{call}{{{{ end }}}}"
        needed: dict[str, str] = {}
        callers = [body]
        while callers:
            for name in re.findall(r'\{\{ template "([a-z -]+)"', callers.pop()):
                if name not in needed:
                    needed[name] = f'{{{{ define "{name}" }}}}{sources[name]}{{{{ end }}}}'
                    callers.append(sources[name])
        return list(needed.values())


def _string(text: str) -> str:
    """A string in Go, in which nothing can act in the template or end the Modelfile's quotes around it."""
    escaped = (it if it.isprintable() and it not in '"\\' else _escape(it) for it in text)
    return f'"{"".join(escaped)}"'


def _escape(character: str) -> str:
    code = ord(character)
    return {"\n": "\\n", "\\": "\\\\"}.get(character) or (f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}")


def _is_plain(tag: str) -> bool:
    """Whether it can stand in a template as text."""
    return tag.isprintable() and not re.search(r'[{}"]', tag)
