"""String literals and subroutines in Go's template language, for the chat templates that Ollama renders.

Ollama gives a template no functions for strings but `slice`, `len` and `print`, so trimming and JSON are written here.
"""

import re

from outlast.exports.formats.gguf.turn_table import ToolListStyle

_SPACE = r'" " "\n" "\t" "\r" "\f" "\v"'
# The words in capitals are replaced before use.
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
# Prints `$rest`, which is JSON as Go writes it, as Python would: with spaces or indents, and <, > and & unescaped.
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
# Builds one tool's JSON in `$tool`. Ollama forgets the order of a tool's keys, so this uses the commonest order: the
# required properties first, and `required` last.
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


def action(code: str) -> str:
    """Return Go code between the double braces of a template action."""
    return "{{ " + code + " }}"


def go_string(text: str) -> str:
    """Return a Go string literal for any text, in which nothing can act in a template or end a Modelfile's quotes."""
    return '"' + "".join(map(_escape_character, text)) + '"'


def _escape_character(character: str) -> str:
    """Return a character as it stands in a Go string. A quote gets a numeric escape, so that no quote remains."""
    if character == "\n":
        return "\\n"
    if character == "\\":
        return "\\\\"
    if character.isprintable() and character != '"':
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def routine_definitions(body: str, tool_list_style: ToolListStyle | None) -> list[str]:
    """Return a `define` block for each routine that a template's body calls, directly or through other routines."""
    sources = _routine_sources(tool_list_style)
    definitions: dict[str, str] = {}
    callers = [body]
    while callers:
        for name in re.findall(r'\{\{ template "([a-z -]+)"', callers.pop()):
            if name not in definitions:
                definitions[name] = action(f'define "{name}"') + sources[name] + "{{ end }}"
                callers.append(sources[name])
    return list(definitions.values())


def _routine_sources(style: ToolListStyle | None) -> dict[str, str]:
    """Return the code of every routine by name, including `tools`, which prints a list of tools in the given style."""
    sources = {name: code.replace("SPACE", _SPACE).replace("RESPELL", _RESPELL) for name, code in _ROUTINES.items()}
    if not style:
        return sources
    indent_step = go_string(" " * (style.indent or 0))
    sources["indented object"] = sources["indented object"].replace("STEP", indent_step)
    print_separator = "{{ if $i }}" + action(go_string(style.separator)) + "{{ end }}"
    tool_json = '(printf `{"type":"function","function":%s}` $tool)' if style.is_wrapped else "$tool"
    printer = "indented object" if style.indent else "object"
    print_tool = action(f'template "{printer}" {tool_json}')
    sources["tools"] = "{{ range $i, $_ := . }}" + print_separator + _TOOL + print_tool + "{{ end }}"
    return sources
