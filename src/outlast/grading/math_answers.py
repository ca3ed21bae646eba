"""The final expression of a text. Left to find that itself, math-verify reads a bare `2^{10}` as 2.

A box, and a text without words, are one expression already. Only prose is searched.
"""

import re

from outlast.data.quantities import last_number
from outlast.grading.math_equality import FUNCTIONS

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed (-?\d+(?:\.\d+)?|[A-Za-z])(?=\.?(?:[$\s]|\Z))")
_FINAL_MARK = re.compile(r"####(?! *(?-i:[A-Z][a-z]))|\banswer(?: is\b:?|\**:)\**|<answer>", re.IGNORECASE)
# Two prices in a sentence are no formula between dollars.
_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,2000}?)\\\)|(?<!\\)\$((?:\\\$|[^$\n])+?)\$(?![\d$])", re.DOTALL
)
_CONJUNCTION = re.compile(
    r"\$(?:,|,? or|,? and) \$(?=[^$]+\$(?!\d))|(?<=[\d}]),? (?:or (?=-?\d)|and (?=-?\d++(?!/))|(?:or|and) (?=[a-z] ?=))"
)
_COMMAND = re.compile(r"\\(?:text[a-z]*|math[a-z]+|mbox|operatorname|begin|end) ?\{[^{}]*\}|\\[A-Za-z]+")
_SIGN_OF_PROSE = re.compile(
    rf"""
      # A word. Small letters that an operator or a digit joins, as in 2abc or xyz + 1, are variables.
      \b(?!(?:{FUNCTIONS}|and)\b)
      (?: (?<![-+^/({{])(?<![-+=][ ])(?:[a-z]{{3,}}|is|so|it|be|of|to|in|we|as|at|if)\b(?![-+^/(]|[ ][-+=][ ])
        | [A-Z][a-z]+\b | [A-Z]{{3}}[ ]\d )
    | [^ -~°-¾×÷Α-ω–⁰-⋿]  # a line break, or a character that no formula has
    | << | [-=]> | \*\*[ ][A-Za-z] | \.[ ] | \A\.\. | [,:]\Z | :\) | \A[A-Z]: | \d[ ]\([A-E]\)\Z
    """,
    re.VERBOSE,
)
_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[][()])|</answer>|`")
_PROSE = re.compile(
    rf"(?<![\w\\{{^(])(?!(?:{FUNCTIONS})\b)[A-Za-z][A-Za-z'’]+(?![\w^}}])[,:]?|</?[a-z_]+>|\n|\.(?:\s|\Z)|`"
)
_MATHEMATICS = re.compile(rf"\d|\\[a-z]|[=+^√π∞²³¼-¾⅐-⅞]|\b(?:{FUNCTIONS})\b")
_LIST_OR_EQUATION = re.compile(
    r"[\d}], +-?[\da-z\\]|[\d}],(?:[-\\]|\d\d?(?!\d))|(?:\d[a-z]\b|[-+] ?[a-z]\b|\b[a-z] ?[-+^])[^=]*="
)


def final_expression(text: str) -> str | None:
    """The last box; or else, after any mark such as "The answer is", the last formula, number or expression."""
    text = _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", text)
    boxes = list(_BOX.finditer(text))
    if boxes:
        return _up_to_closing_brace(text[boxes[-1].end() :])
    if re.search(r"(?i)\banswer is\b", text):
        text = text.rstrip("! \n")  # the end of a sentence, and no factorial
    parts = reversed(_FINAL_MARK.split(text))
    return next(filter(None, (_whole(part) or _last_expression(part) for part in parts)), None)


def _whole(text: str) -> str | None:
    """The text without its delimiters, if it has no prose."""
    if re.match(r"\s*\n\s*- ", text):  # a bullet
        return None
    text = _DELIMITER.sub("", text).strip().removesuffix(".").strip("*_ ").removesuffix(".")
    if "\\begin" in text:
        text = text.replace("\n", " ")
    if _SIGN_OF_PROSE.search(_COMMAND.sub("0", text)) or not re.search(r"[\w∞∅]", text):
        return None
    return text


def _last_expression(text: str) -> str | None:
    text = _CONJUNCTION.sub(", ", text.strip(" ").rstrip())
    # A formula without a digit or an operator, such as $x$, only names what the answer is the value of.
    formulas = [each for each in _FORMULA.finditer(text) if _MATHEMATICS.search(each[0]) or not re.search(r"\d", text)]
    if formulas and not re.search(r"\d", text[formulas[-1].end() :]):
        return "".join(formulas[-1].groups("")).strip() or None
    word = re.fullmatch(r"\s*[*(]*([A-Za-z]+)[*)]*\.?(?:</answer>)?", text)
    if word:
        return word[1]
    runs = [run.strip(" *$,:!") for run in _PROSE.split(text) if _MATHEMATICS.search(run)]
    run = runs[-1] if runs else ""
    number = last_number(text)
    # Words that the run leaves out may belong to a number, as in "2 million" or "5 square metres".
    if number and not _LIST_OR_EQUATION.search(run):
        return str(number)
    return run or None


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()].strip() or None
    return None
