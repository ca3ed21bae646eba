"""Whether two texts end in equal mathematics, by math-verify.

It is given only the final expression, as LaTeX. Left to find that itself, it reads a bare `2^{10}` as 2.
"""

import logging
import re
import unicodedata
from functools import cache
from typing import Any

from outlast.data.quantities import last_number, only_number
from outlast.errors import OutlastError
from outlast.evals.function_process import FunctionProcess

PATIENCE_SECONDS = 10
_VERIFY = f"{__name__}:verify_latex"
# At the library's default of 15 digits, 2^{-100} equals 2^{-99}.
_DIGITS = 100

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_FINAL_MARK = re.compile(r"####(?= *[^\sA-Z])|\banswer(?: is\b:?|\**:)\**|<answer>", re.IGNORECASE)
# Two prices in a sentence are no formula between dollars.
_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,2000}?)\\\)|(?<!\\)\$((?:\\\$|[^$\n])+?)\$(?![\d$])", re.DOTALL
)
_CONJUNCTION = re.compile(r"\$,? (?:or|and) \$(?=[^$]+\$(?!\d))|(?<=[\d}]),? (?:or (?=-?\d)|(?:or|and) (?=[a-z] ?=))")
_FUNCTIONS = "sqrt|pi|log|ln|exp|sin|cos|tan"
_PROSE = re.compile(
    rf"(?<![\w\\{{^(])(?!(?:{_FUNCTIONS})\b)[A-Za-z][A-Za-z'’]+(?![\w^}}])[,:]?|</?[a-z_]+>|\n|\.(?:\s|\Z)|`"
)
_MATHEMATICS = re.compile(rf"\d|\\[a-z]|[=+^√π∞²³¼-¾⅐-⅞]|\b(?:{_FUNCTIONS})\b")
_LIST_OR_EQUATION = re.compile(r"\d, +-?[\da-z]|(?:\d[a-z]\b|[-+] ?[a-z]\b|\b[a-z] ?[-+^])[^=]*=")
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ]+")
_AS_LATEX = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\*\*", "^"),
        (r"[−–]", "-"),
        (r"[×·⋅]", r"\\cdot "),
        (r"\^\(([^()]*)\)", r"^{\1}"),
        (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"(?:√|(?<!\\)sqrt) ?(?:\(([^()]*)\)|(\d+|[a-z]\b))", r"\\sqrt{\1\2}"),
        (rf"(?<![A-Za-z\\])({_FUNCTIONS})(?![A-Za-z])", r"\\\1 "),
        (r"\A[A-Za-z]{3,}\Z", r"\\text{\g<0>}"),  # as a product of variables, a word equals its anagrams
    )
]


def final_expression(text: str) -> str | None:
    """The last box; or else, after any mark such as "The answer is", the last formula, number or expression."""
    boxes = list(_BOX.finditer(text))
    if boxes:
        return _up_to_closing_brace(text[boxes[-1].end() :])
    parts = reversed(_FINAL_MARK.split(text))
    return next(filter(None, map(_last_expression, parts)), None)


def _last_expression(text: str) -> str | None:
    text = _CONJUNCTION.sub(", ", text.strip())
    # A formula without a digit or an operator, such as $x$, only names what the answer is the value of.
    formulas = [each for each in _FORMULA.finditer(text) if _MATHEMATICS.search(each[0]) or not re.search(r"\d", text)]
    if formulas and not re.search(r"\d", text[formulas[-1].end() :]):
        return "".join(formulas[-1].groups("")).strip() or None
    word = re.fullmatch(r"[*(]*([A-Za-z]+)[*)]*\.?(?:</answer>)?", text)
    if word:
        return word[1]
    runs = [run.strip(" *$,:!") for run in _PROSE.split(text) if _MATHEMATICS.search(run)]
    run = runs[-1] if runs else ""
    number = last_number(text)
    # Words that the run leaves out may belong to a number, as in "2 million" or "5 square metres".
    if number and not _LIST_OR_EQUATION.search(run):
        return str(number)
    return run or None


def are_equal(expected: str, found: str) -> bool:
    """Takes two final expressions. Raises TimeoutError if they cannot be compared in time, as `9^{9^{9^9}}` cannot."""
    if expected == found:
        return True
    expected_number = only_number(expected)
    found_number = only_number(found)
    if expected_number and found_number:
        return expected_number.equals(found_number)
    return bool(verifier().call(_VERIFY, _latex(found), {"expected": _latex(expected)}, "", PATIENCE_SECONDS))


@cache
def verifier() -> FunctionProcess:
    """The process that runs math-verify. The library calls all its own errors a wrong answer, so it is tried first."""
    process = FunctionProcess({_VERIFY: "match"})
    if not process.call(_VERIFY, r"\sqrt{4}", {"expected": "1+1"}, "", 12 * PATIENCE_SECONDS):
        raise OutlastError(
            "math-verify does not find that 1+1 is 2. Install it again, with the packages that it needs."
        )
    return process


def verify_latex(prediction: str, row: dict[str, Any]) -> bool:
    """Runs in the verifier's process. The library's own time-outs are off, since they pass for wrong answers."""
    from math_verify import LatexExtractionConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    expected, found = (
        parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=None)
        for latex in (row["expected"], prediction)
    )
    return bool(verify(expected, found, numeric_precision=_DIGITS, timeout_seconds=None))


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()].strip() or None
    return None


def _latex(expression: str) -> str:
    """Plain and Unicode notation, of which math-verify would read only the start, is put into LaTeX."""
    number = only_number(expression)
    if number:
        fraction = f"\\frac{{{number.value.numerator}}}{{{number.value.denominator}}}"
        return f"{fraction} \\cdot \\frac{{1}}{{100}}" if number.is_percentage else fraction
    expression = _SUPERSCRIPTS.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", expression)
    for pattern, replacement in _AS_LATEX:
        expression = pattern.sub(replacement, expression)
    # The library would round a decimal to six places.
    return re.sub(r"(?<![\d,])(\d*)\.(\d+)", _as_fraction, expression)


def _as_fraction(decimal: re.Match[str]) -> str:
    digits = (decimal[1] + decimal[2]).lstrip("0") or "0"
    return f"(\\frac{{{digits}}}{{1{'0' * len(decimal[2])}}})"
