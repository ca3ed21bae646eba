"""Whether two expressions are equal, by math-verify. Each is read whole, as LaTeX."""

import logging
import re
import unicodedata
from fractions import Fraction
from functools import cache
from typing import Any

from outlast.data.quantities import SCALES, Quantity, only_number
from outlast.errors import OutlastError
from outlast.grading.function_process import FunctionProcess

PATIENCE_SECONDS = 10
FUNCTIONS = "sqrt|pi|log|ln|exp|sin|cos|tan"
"""The names that plain text writes without a backslash."""
_VERIFY = f"{__name__}:verify_latex"
# At the library's default of 15 digits, 2^{-100} equals 2^{-99}.
_DIGITS = 100

_TEXT = r"\\(?:text[a-z]*|mathrm|mbox) ?"
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ]+")
# Applied in order. math-verify would read only the start of plain and Unicode notation.
_AS_LATEX = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),
        (r"(?:(?<!\\)\\[,;:! ]|\\q?quad|\\displaystyle|[~\s])+", " "),
        (r"\A\*\*|\*\*\Z|(?<!\.)\.\Z|\\(?:text)?color\{[a-z]+\}", ""),
        (rf"\A{_TEXT}\{{([^{{}}]*\d[^{{}}]*)\}}\Z", r"\1"),
        # What introduces a value: the letter of a choice, or "Answer:".
        (rf"\A({_TEXT}\{{ ?)?(?:\(?[A-E]\)|(?i:[a-z ]*answer(?::| is)))(?(1) ?\}} ?| )(?=[-\d\\])(?!{_TEXT})", ""),
        (rf"(?<=\d)(?:st|nd|rd|th|\^\{{(?:{_TEXT}\{{)?(?:st|nd|rd|th)\}}+| ?[€£¥])\Z", ""),
        (rf"{_TEXT}\{{ ?([ei]|pi) ?\}}", r" \1"),
        (rf"(?:{_TEXT}\{{ ?)?\bper ?cent\b(?: ?\}}\Z)?", r"\\%"),
        (r"\A([A-Za-z]?) ?(?:≈|\\approx)", r"\1="),
        (r"\*\*", "^"),
        (r"[−–]", "-"),
        (r"[×·⋅]", r"\\cdot "),
        (r"\^\(([^()]*)\)", r"^{\1}"),
        (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"(?:√|\\?sqrt) ?\(([^()]*)\)|(?:√|(?<!\\)sqrt) ?(\d+|[a-z]\b)", r"\\sqrt{\1\2}"),
        (rf"(?<![A-Za-z\\])({FUNCTIONS})(?![A-Za-z])", r"\\\1 "),
        (r"\A[A-Za-z]{3,}(?: [A-Za-z]+)*\Z", r"\\text{\g<0>}"),  # as a product of variables, a word equals its anagrams
        (r"((?<![\d_])\d++|\)) ?(?=\(|\\left\()", r"\1 \\cdot "),  # the library adds 6(7), as a mixed number
        (r"(?<=\d)_(?:(\d+)|\{(\d+)\})", r" \\cdot b_{\1\2}"),  # the library drops a base, and keeps a variable
        # The library divides hours by minutes.
        (rf"(?i)\A(\d\d?):(\d\d) ?(?:{_TEXT}\{{ ?)?([ap])\.?m\.?\}}?\Z", r"\\text{\1h\2\3m}"),
        (r"\A(\d\d?):(0\d)\Z", r"\\text{\1h\2}"),
    )
]
_SCALE = re.compile(rf"(?<=\d) ?({_TEXT}\{{ ?)?({'|'.join(SCALES)})\b")
# The library's own list of units takes the variable out of 3t and 2m. Here one letter is a unit only in `2 m`.
_UNIT_WORD = r"(?!(?:and|abc|xyz)\b)(?:[A-Za-z]{3,}|[ckm]m|[km]g|m[lL]|[kM][JNVW]|ft|in|yd|mi|hr|sq|oz|lb|Hz|Pa)\b"
_UNIT_LETTER = r"(?:(?<=[ /])(?:[msghlLKNJWVΩ]|μm|\\Omega)\b)"
_UNIT_PART = rf"(?:(?:\\mu ?)?{_TEXT}\{{(?! ?(?:or|and)\b)(?:[^{{}}\d]|\{{-?\d\}})*\}}|{_UNIT_WORD}|{_UNIT_LETTER})"
_UNIT = re.compile(
    rf"(?:(?<=[\d}})])|(?<=\\pi))(?:(?:[ /]|\\cdot)*+{_UNIT_PART}(?:\^\{{-?\d\}})?){{1,6}}\Z"
    rf"|(?:(?<=°)|(?<=\\circ)|(?<=\\circ\}})) ?(?:[CF]|{_TEXT}\{{ ?[CF]\}})\Z"
)
_LEFT_SIDE = re.compile(r"\A(?:[A-Za-z]\w* ?|(?:\\[a-z]++| x |[^A-Za-z,<>\\])*)=")
# No item of a list starts with a zero, so these commas part thousands.
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?=(?:,\d{3})*,0\d\d)(?:,\d{3})+(?!\d)")
_DECIMAL = re.compile(
    r"(?<!\d)(\d{0,999})\.(?=\d|\\overline)(\d{0,999})(?!\d)(?:\\overline ?(?:\{(\d{1,999})\}|(\d)))?"
)


def are_equal(expected: str, found: str) -> bool:
    """Raises TimeoutError if the two cannot be compared in time, as `9^{9^{9^9}}` cannot."""
    if _unspaced(expected) == _unspaced(found):
        return True
    expected = _latex(expected)
    found = _latex(found)
    expected_number = _number(expected, other=found)
    found_number = _number(found, other=expected)
    if expected_number and found_number:
        return expected_number.equals(found_number)
    row = {"expected": _exact(expected, expected_number)}
    return bool(verifier().call(_VERIFY, _exact(found, found_number), row, "", PATIENCE_SECONDS))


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
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    config = LatexExtractionConfig(
        normalization_config=LatexNormalizationConfig(
            basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all", equations=False
        )
    )
    expected, found = (
        parse(f"\\boxed{{{latex}}}", [config], extraction_mode="first_match", parsing_timeout=None)
        for latex in (row["expected"], prediction)
    )
    if not verify(expected, found, numeric_precision=_DIGITS, timeout_seconds=None):
        return False
    # The library rounds the difference of two numbers, and so takes 1/2004! for 1/2006!.
    if all(getattr(parsed[0], "is_number", False) for parsed in (expected, found)):
        return (expected[0].doit() - found[0].doit()).is_zero is not False
    return True


def _unspaced(expression: str) -> str:
    """Keeps the space of `1 1/2`, and that of the list `1, 200`."""
    return re.sub(r"(?<!\d)(?<!\d,) | (?!\d)", "", expression)


def _latex(expression: str) -> str:
    """The expression in LaTeX, without a unit at its end."""
    expression = _SUPERSCRIPTS.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", expression)
    for pattern, replacement in _AS_LATEX:
        expression = pattern.sub(replacement, expression).strip()
    expression = _SCALE.sub(lambda scale: f" \\cdot {SCALES[scale[2]]} {scale[1] or ''}", expression)
    unit = _UNIT.search(expression.rstrip())
    if not unit:
        return expression
    value = expression[: unit.start()]
    may_be_variable = re.match(f" {_UNIT_LETTER}", unit[0])
    return expression if may_be_variable and not re.fullmatch(r"(?:\w+ ?= ?)?[-\d.,]+", value) else value


def _number(latex: str, other: str) -> Quantity | None:
    """`x = 18` and `9 * 2 = 18` are the number 18, unless the other expression is an equation too."""
    return only_number(latex if "=" in other else _LEFT_SIDE.sub("", latex))


def _exact(latex: str, number: Quantity | None) -> str:
    """With fractions for decimals, which the library would round to six places."""
    if number:
        return _fraction(number.value / 100 if number.is_percentage else number.value)
    latex = _THOUSANDS.sub(lambda digits: digits[0].replace(",", ""), latex)
    return _DECIMAL.sub(_as_fraction, latex)


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, places, braced, single = decimal.groups("")
    repeated = braced or single
    value = Fraction(int(whole + places or "0"))
    if repeated:
        value += Fraction(int(repeated), 10 ** len(repeated) - 1)
    return f"({_fraction(value / 10 ** len(places))})"


def _fraction(value: Fraction) -> str:
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
