"""Finding the final mathematical expression in a text, for the `math` match.

math-verify can search a text itself, but it then reads a bare `2^{10}` as 2. Here the content of a box, or a text
without words, is taken whole. Only prose is searched.
"""

import re

from outlast.data.formats.quantities import last_number
from outlast.grading.math_equality import FUNCTION_NAMES

_BOX_OPENING = re.compile(r"\\(?:boxed|fbox) ?\{")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed (-?\d+(?:\.\d+)?|[A-Za-z])(?=\.?(?:[$\s]|\Z))")
# What announces the answer: GSM8K's `####` unless it begins a heading, "answer is", "Answer:" or `<answer>`.
_ANSWER_MARK = re.compile(r"####(?! *(?-i:[A-Z][a-z]))|\banswer(?: is\b:?|\**:)\**|<answer>", re.IGNORECASE)
# A formula between `$$`, `\[ \]`, `\( \)` or `$`. The dollar signs of two prices in a sentence do not count.
_DELIMITED_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,2000}?)\\\)|(?<!\\)\$((?:\\\$|[^$\n])+?)\$(?![\d$])", re.DOTALL
)
# The "and", "or" or comma between the items of a list of solutions.
_CONJUNCTION = re.compile(
    r"\$(?:,|,? or|,? and) \$(?=[^$]+\$(?!\d))|(?<=[\d}]),? (?:or (?=-?\d)|and (?=-?\d++(?!/))|(?:or|and) (?=[a-z] ?=))"
)
_LATEX_COMMAND = re.compile(r"\\(?:text[a-z]*|math[a-z]+|mbox|operatorname|begin|end) ?\{[^{}]*\}|\\[A-Za-z]+")
_SIGN_OF_PROSE = re.compile(
    rf"""
      # A word. Small letters that an operator or a digit joins, as in 2abc or xyz + 1, are variables.
      \b(?!(?:{FUNCTION_NAMES}|and)\b)
      (?: (?<![-+^/({{])(?<![-+=][ ])(?:[a-z]{{3,}}|is|so|it|be|of|to|in|we|as|at|if)\b(?![-+^/(]|[ ][-+=][ ])
        | [A-Z][a-z]+\b | [A-Z]{{3}}[ ]\d )
    | [^ -~°-¾×÷Α-ω–⁰-⋿]  # a line break, or a character that no formula has
    | << | [-=]> | \*\*[ ][A-Za-z] | \.[ ] | \A\.\. | [,:]\Z | :\) | \A[A-Z]: | \d[ ]\([A-E]\)\Z
    """,
    re.VERBOSE,
)
_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[][()])|</answer>|`")
_WORD_OR_BREAK = re.compile(
    rf"(?<![\w\\{{^(])(?!(?:{FUNCTION_NAMES})\b)[A-Za-z][A-Za-z'’]+(?![\w^}}])[,:]?|</?[a-z_]+>|\n|\.(?:\s|\Z)|`"
)
_SIGN_OF_MATH = re.compile(rf"\d|\\[a-z]|[=+^√π∞²³¼-¾⅐-⅞]|\b(?:{FUNCTION_NAMES})\b")
# Signs that a last number is only part of the answer: it ends a list, or an equation that has a variable.
_LIST_OR_EQUATION = re.compile(
    r"[\d}], +-?[\da-z\\]|[\d}],(?:[-\\]|\d\d?(?!\d))|(?:\d[a-z]\b|[-+] ?[a-z]\b|\b[a-z] ?[-+^])[^=]*="
)


def final_expression(text: str) -> str | None:
    """Return the expression that a text gives as its final answer, or None if it has none.

    That is the content of the last `\\boxed{}`. Without a box, it is the last formula, number or expression, looked
    for first after a mark such as "The answer is".
    """
    text = _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", text)
    boxes = list(_BOX_OPENING.finditer(text))
    if boxes:
        return _up_to_closing_brace(text[boxes[-1].end() :])
    if re.search(r"(?i)\banswer is\b", text):
        text = text.rstrip("! \n")  # here `!` ends a sentence, and is not a factorial
    for part in reversed(_ANSWER_MARK.split(text)):
        expression = _as_whole_expression(part) or _last_expression_in_prose(part)
        if expression:
            return expression
    return None


def _as_whole_expression(text: str) -> str | None:
    """Return the text without math delimiters or emphasis if all of it is one expression, or None if it has prose."""
    begins_with_bullet = re.match(r"\s*\n\s*- ", text)
    if begins_with_bullet:
        return None
    text = _DELIMITER.sub("", text).strip().removesuffix(".").strip("*_ ").removesuffix(".")
    if "\\begin" in text:  # a matrix or other environment may span lines
        text = text.replace("\n", " ")
    has_prose = _SIGN_OF_PROSE.search(_LATEX_COMMAND.sub("0", text))
    has_value = re.search(r"[\w∞∅]", text)
    if has_prose or not has_value:
        return None
    return text


def _last_expression_in_prose(text: str) -> str | None:
    """Return the last delimited formula of a text, or else its only word, or its last number or run of mathematics."""
    text = _CONJUNCTION.sub(", ", text.strip(" ").rstrip())
    formulas = list(_DELIMITED_FORMULA.finditer(text))
    if re.search(r"\d", text):
        # A formula with no digit or operator, such as $x$, only names the quantity whose value is the answer.
        formulas = [formula for formula in formulas if _SIGN_OF_MATH.search(formula[0])]
    if formulas and not re.search(r"\d", text[formulas[-1].end() :]):
        return "".join(formulas[-1].groups("")).strip() or None
    if only_word := re.fullmatch(r"\s*[*(]*([A-Za-z]+)[*)]*\.?(?:</answer>)?", text):
        return only_word[1]
    math_runs = [run.strip(" *$,:!") for run in _WORD_OR_BREAK.split(text) if _SIGN_OF_MATH.search(run)]
    last_run = math_runs[-1] if math_runs else ""
    # The number is read from the whole text, since words may belong to it, as in "2 million" or "5 square metres".
    number = last_number(text)
    if number and not _LIST_OR_EQUATION.search(last_run):
        return str(number)
    return last_run or None


def _up_to_closing_brace(text: str) -> str | None:
    """Return the text up to the `}` that closes a brace opened just before it, or None if empty or unclosed."""
    depth = 1
    # Matching a backslash together with its next character passes over escaped braces.
    for token in re.finditer(r"\\.|[{}]", text):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return text[: token.start()].strip() or None
    return None
