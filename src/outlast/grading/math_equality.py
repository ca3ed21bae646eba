"""Deciding whether two mathematical expressions are equal.

Both are rewritten as LaTeX. Plain numbers are then compared here, and anything else by the math-verify library, which
runs in a child process so that it can be given a time limit.
"""

import logging
import re
import unicodedata
from fractions import Fraction
from functools import cache

from outlast.data.formats.quantities import SCALES, Quantity, only_number
from outlast.errors import OutlastError
from outlast.grading.function_process import FunctionProcess
from outlast.storage.records import Json

TIMEOUT_SECONDS = 10
FUNCTION_NAMES = "sqrt|pi|log|ln|exp|sin|cos|tan"
"""A regex for the functions and constants that LaTeX writes with a backslash, and plain text without."""
_VERIFY_LATEX = f"{__name__}:verify_latex"
# At the library's default of 15 digits, 2^{-100} equals 2^{-99}.
_PRECISION_DIGITS = 100

_TEXT = r"\\(?:text[a-z]*|mathrm|mbox) ?"
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ]+")
# These are applied in order. Without them, math-verify would read only the start of plain or Unicode notation.
_LATEX_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # LaTeX's thousands separators, and then its spacing commands.
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),
        (r"(?:(?<!\\)\\[,;:! ]|\\q?quad|\\displaystyle|[~\s])+", " "),
        # Bold marks, a final full stop and colours; and then a \text{} around a whole value.
        (r"\A\*\*|\*\*\Z|(?<!\.)\.\Z|\\(?:text)?color\{[a-z]+\}", ""),
        (rf"\A{_TEXT}\{{([^{{}}]*\d[^{{}}]*)\}}\Z", r"\1"),
        # What introduces a value: the letter of a choice, or "Answer:".
        (rf"\A({_TEXT}\{{ ?)?(?:\(?[A-E]\)|(?i:[a-z ]*answer(?::| is)))(?(1) ?\}} ?| )(?=[-\d\\])(?!{_TEXT})", ""),
        # The ending of an ordinal, or a currency sign after the number.
        (rf"(?<=\d)(?:st|nd|rd|th|\^\{{(?:{_TEXT}\{{)?(?:st|nd|rd|th)\}}+| ?[€£¥])\Z", ""),
        # Constants that are set as text, percentages in words, and an approximate value.
        (rf"{_TEXT}\{{ ?([ei]|pi) ?\}}", r" \1"),
        (rf"(?:{_TEXT}\{{ ?)?\bper ?cent\b(?: ?\}}\Z)?", r"\\%"),
        (r"\A([A-Za-z]?) ?(?:≈|\\approx)", r"\1="),
        # Plain and Unicode operators, exponents, roots and functions.
        (r"\*\*", "^"),
        (r"[−–]", "-"),
        (r"[×·⋅]", r"\\cdot "),
        (r"\^\(([^()]*)\)", r"^{\1}"),
        (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"(?:√|\\?sqrt) ?\(([^()]*)\)|(?:√|(?<!\\)sqrt) ?(\d+|[a-z]\b)", r"\\sqrt{\1\2}"),
        (rf"(?<![A-Za-z\\])({FUNCTION_NAMES})(?![A-Za-z])", r"\\\1 "),
        (r"\A[A-Za-z]{3,}(?: [A-Za-z]+)*\Z", r"\\text{\g<0>}"),  # as a product of variables, a word equals its anagrams
        (r"((?<![\d_])\d++|\)) ?(?=\(|\\left\()", r"\1 \\cdot "),  # the library adds 6(7), as a mixed number
        (r"(?<=\d)_(?:(\d+)|\{(\d+)\})", r" \\cdot b_{\1\2}"),  # the library drops a base, and keeps a variable
        # The library divides hours by minutes.
        (rf"(?i)\A(\d\d?):(\d\d) ?(?:{_TEXT}\{{ ?)?([ap])\.?m\.?\}}?\Z", r"\\text{\1h\2\3m}"),
        (r"\A(\d\d?):(0\d)\Z", r"\\text{\1h\2}"),
    )
]
_SCALE_WORD = re.compile(rf"(?<=\d) ?({_TEXT}\{{ ?)?({'|'.join(SCALES)})\b")
# The library's own list of units takes the variable out of 3t and 2m. Here one letter is a unit only in `2 m`.
_UNIT_WORD = r"(?!(?:and|abc|xyz)\b)(?:[A-Za-z]{3,}|[ckm]m|[km]g|m[lL]|[kM][JNVW]|ft|in|yd|mi|hr|sq|oz|lb|Hz|Pa)\b"
_UNIT_LETTER = r"(?:(?<=[ /])(?:[msghlLKNJWVΩ]|μm|\\Omega)\b)"
_UNIT_PART = rf"(?:(?:\\mu ?)?{_TEXT}\{{(?! ?(?:or|and)\b)(?:[^{{}}\d]|\{{-?\d\}})*\}}|{_UNIT_WORD}|{_UNIT_LETTER})"
_TRAILING_UNIT = re.compile(
    rf"(?:(?<=[\d}})])|(?<=\\pi))(?:(?:[ /]|\\cdot)*+{_UNIT_PART}(?:\^\{{-?\d\}})?){{1,6}}\Z"
    rf"|(?:(?<=°)|(?<=\\circ)|(?<=\\circ\}})) ?(?:[CF]|{_TEXT}\{{ ?[CF]\}})\Z"
)
# The `x =` or `9 * 2 =` that may stand before a result.
_LEFT_SIDE = re.compile(r"\A(?:[A-Za-z]\w* ?|(?:\\[a-z]++| x |[^A-Za-z,<>\\])*)=")
# No item of a list starts with a zero, so in a number with a group like `,080` the commas separate thousands.
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?=(?:,\d{3})*,0\d\d)(?:,\d{3})+(?!\d)")
# The groups are the whole part, the decimal places, and the repeating digits of an \overline with or without braces.
_DECIMAL = re.compile(
    r"(?<!\d)(\d{0,999})\.(?=\d|\\overline)(\d{0,999})(?!\d)(?:\\overline ?(?:\{(\d{1,999})\}|(\d)))?"
)


def are_equal(expected: str, found: str) -> bool:
    """Return whether two expressions, in LaTeX or plain notation, have the same value.

    Raises TimeoutError if they cannot be compared in time, as happens with `9^{9^{9^9}}`.
    """
    if _without_spaces(expected) == _without_spaces(found):
        return True
    expected = _to_latex(expected)
    found = _to_latex(found)
    expected_number = _as_plain_number(expected, other=found)
    found_number = _as_plain_number(found, other=expected)
    if expected_number and found_number:
        return expected_number.equals(found_number)
    row = {"expected": _with_exact_fractions(expected, expected_number)}
    prediction = _with_exact_fractions(found, found_number)
    return bool(verifier_process().call(_VERIFY_LATEX, prediction, row, "", TIMEOUT_SECONDS))


@cache
def verifier_process() -> FunctionProcess:
    """Return the child process that runs math-verify, starting it on first use.

    The library reports its own errors as wrong answers, so a new process must first pass a comparison that is true.
    """
    process = FunctionProcess({_VERIFY_LATEX: "match"})
    if not process.call(_VERIFY_LATEX, r"\sqrt{4}", {"expected": "1+1"}, "", 12 * TIMEOUT_SECONDS):
        raise OutlastError(
            "math-verify does not find that 1+1 is 2. Install it again, with the packages that it needs."
        )
    return process


def verify_latex(prediction: str, row: Json) -> bool:
    """Return whether math-verify finds the LaTeX `prediction` equal to `row["expected"]`.

    This runs in the verifier's process. The library's own time-outs are off, because they look like wrong answers.
    """
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    config = LatexExtractionConfig(
        normalization_config=LatexNormalizationConfig(
            basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all", equations=False
        )
    )
    expected = parse(f"\\boxed{{{row['expected']}}}", [config], extraction_mode="first_match", parsing_timeout=None)
    found = parse(f"\\boxed{{{prediction}}}", [config], extraction_mode="first_match", parsing_timeout=None)
    if not verify(expected, found, numeric_precision=_PRECISION_DIGITS, timeout_seconds=None):
        return False
    # The library rounds the difference of two numbers, and so takes 1/2004! for 1/2006!.
    if all(getattr(parsed[0], "is_number", False) for parsed in (expected, found)):
        difference = expected[0].doit() - found[0].doit()
        return difference.is_zero is not False  # SymPy gives None when it cannot tell
    return True


def _without_spaces(expression: str) -> str:
    """Remove the spaces that carry no meaning. Those in the mixed number `1 1/2` and in the list `1, 200` are kept."""
    return re.sub(r"(?<!\d)(?<!\d,) | (?!\d)", "", expression)


def _to_latex(expression: str) -> str:
    """Rewrite an expression as LaTeX that math-verify reads whole, with "million" as a factor and no final unit."""
    expression = _SUPERSCRIPTS.sub(lambda exponent: f"^{{{unicodedata.normalize('NFKC', exponent[0])}}}", expression)
    for pattern, replacement in _LATEX_REWRITES:
        expression = pattern.sub(replacement, expression).strip()
    expression = _SCALE_WORD.sub(lambda scale: f" \\cdot {SCALES[scale[2]]} {scale[1] or ''}", expression)
    return _without_unit(expression)


def _without_unit(latex: str) -> str:
    """Remove a unit from the end. One letter is a unit only after a plain number: in `2 m`, but not in `x + 2 m`."""
    unit = _TRAILING_UNIT.search(latex.rstrip())
    if not unit:
        return latex
    value = latex[: unit.start()]
    may_be_variable = re.match(f" {_UNIT_LETTER}", unit[0])
    if may_be_variable and not re.fullmatch(r"(?:\w+ ?= ?)?[-\d.,]+", value):
        return latex
    return value


def _as_plain_number(latex: str, other: str) -> Quantity | None:
    """Return the number that an expression consists of, or None if it is anything more.

    `x = 18` and `9 * 2 = 18` count as the number 18, unless the `other` side of the comparison is an equation too.
    """
    if "=" not in other:
        latex = _LEFT_SIDE.sub("", latex)
    return only_number(latex)


def _with_exact_fractions(latex: str, number: Quantity | None) -> str:
    """Rewrite an expression's decimals as fractions, because math-verify rounds decimals to six places.

    `number` is the expression's value if it is a plain number, and None otherwise.
    """
    if number:
        return _latex_fraction(number.value / 100 if number.is_percentage else number.value)
    latex = _THOUSANDS.sub(lambda digits: digits[0].replace(",", ""), latex)
    return _DECIMAL.sub(_decimal_as_fraction, latex)


def _decimal_as_fraction(decimal: re.Match[str]) -> str:
    """Return the exact value of a match of `_DECIMAL`, which may have repeating digits, as LaTeX in parentheses."""
    whole, places, repeating_in_braces, repeating_digit = decimal.groups("")
    repeating = repeating_in_braces or repeating_digit
    value = Fraction(int(whole + places or "0"))
    if repeating:
        value += Fraction(int(repeating), 10 ** len(repeating) - 1)
    return f"({_latex_fraction(value / 10 ** len(places))})"


def _latex_fraction(value: Fraction) -> str:
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
