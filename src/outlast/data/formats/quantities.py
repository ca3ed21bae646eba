"""Reading numbers as people and models write them: with separators, fractions, percentages, units and LaTeX.

`last_number` gives the value of the last number in a text. The text is first normalized, so that each thing has one
spelling. The patterns after `_NUMBER` then judge from its surroundings whether a number has a sign, and whether it is
only a part of an expression, whose value is not that number's.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, localcontext
from fractions import Fraction

_MAX_NUMBER_CHARS = 1000
_CONTEXT_CHARS = 80
"""How many characters before a number can make it a part of an expression."""
_MIN_CODE_DIGITS = 5
"""Bare numbers that all have the same number of digits, this many or more, are codes and not amounts."""
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ"
_UNIT = r"(?:[kcdmnµμ]?m|[mµμ]?s|ft|in|yd|mi|km|k?g|hr?|sec|min|mol|m?L|K|Hz)"
_EXPONENT = r"(?: ?\^ ?|\*\*)(?:[-−]?\d|\{ ?[-−]?\d ?\}|\([-−]?\d\))(?!\d)"
_CURRENCY = r"[$€£¥₹₩₽]"

# Applied in order. They leave one way to write each thing, and take out the digits that are no number.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Unicode's dashes and slashes, and markup.
        (r"[➖˗]", "−"),
        (r"[‐‑‒–—―]", "-"),
        (r"[⁄∕]", "/"),
        (r"<sup>([^<>]*)</sup>", r"^{\1}"),
        (r"</?[A-Za-z_]+>", " "),
        (r"(?<![\w})\]])__?([^_\n]+)__?(?!\w)", r"\1"),  # Markdown's emphasis
        # LaTeX's separators, spaces, signs and text.
        (r"(?<=\d)\{(?:\.\}(?=\d)|,\}(?=\d\d?(?!\d)))", "."),
        (r"(?<=\d)(?:\{,\}|,\\! ?)(?: |\\[,!])?(?=\d)", ","),
        (r"\\(?:left|right|displaystyle)(?![A-Za-z])|\\!", ""),
        (r"\\[,;: ]|\\q?quad|~", " "),
        (r"[^\S\n]+", " "),
        (r"\\([$%])", r"\1"),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
        (r"\^\{(?:\\[a-z]+\{)?(st|nd|rd|th)\}\}?", r"\1"),
        (rf"(\\(?:text[a-z]*|mathrm|mbox) ?\{{[^{{}}\d]*\}})\}}?\$?{_EXPONENT}", r"\1"),
        (r"\\(?:text[a-z]*|math(?:rm|bf)|mbox|boldsymbol) ?\{([^{}]*)\}", r" \1 "),
        (r" +", " "),
        # Digits that belong to a unit or a name.
        (rf"(?<![A-Za-z\\])({_UNIT}|[A-Za-z]{{4,}})\$?{_EXPONENT}", r"\1"),
        (rf"(?<![A-Za-z\\])({_UNIT})[23](?![\d.,]?\d)", r"\1"),  # 54 cm2
        (r"(?<![A-Za-z\\])([A-Za-z]+)_(?:\d+|\{\d+\})", r"\1"),  # x_1
        (r"\b(?:CO2|H2O|O2|[23]D)\b", "it"),
        # Fractions.
        (r"\\(?:[dtcs]|nice)?frac ?(?:(\d)|\{ ?([^{}]*?) ?\}) ?(?:(\d)|\{ ?([^{}]*?) ?\})", r"\\frac{\1\2}{\3\4}"),
        (r"(?<![\d.])(\d+) ?\\over ?(\d+)", r"\1/\2"),
    )
]

# Digits, with thousands set apart by commas (also in the Indian way), spaces or apostrophes.
_WHOLE = r"(?:[1-9]\d{0,2}(?:(?:,\d\d){0,4}(?:,\d{3})++|(?:[ ]\d{3}){1,6}(?!/)|(?:['’]\d{3})++)(?!\d)|\d++)"
_DECIMAL = rf"(?:{_WHOLE}(?:\.\d++)?|(?<![A-Za-z\d.])\.\d+)"
# A fraction or a mixed number; or a number with a decimal comma; or one with a decimal point and any exponent.
_NUMBER = re.compile(
    rf"""
      (?:(?P<whole>{_WHOLE})(?:[ ]and[ ]|[ ]|(?=\\)))?
      (?: \\frac\{{(?P<latex_top>[-−]?[ ]?{_DECIMAL})\}}\{{(?P<latex_bottom>[-−]?[ ]?{_DECIMAL})\}}
        | (?P<top>{_DECIMAL})[ ]?/[ ]?(?P<bottom>[-−]?{_DECIMAL}) )
    | (?<!\d,)(?P<comma>(?:\d{{1,3}}(?:\.\d{{3}}){{1,6}},\d+|\d+,\d\d?|0,\d+))(?![.,]?\d|[ ]?(?:[)\]}}]|\\\}}))
    | (?P<decimal>{_DECIMAL}(?:[eE][-−+]?\d{{1,3}}(?!\d))?)
    """,
    re.VERBOSE,
)
_PERCENT = re.compile(r"[ $}]*(?:%|per ?cent\b)", re.IGNORECASE)
_SCALE = re.compile(rf"[ $}}]*({'|'.join(SCALES)})\b", re.IGNORECASE)

# The pieces of which a formula is made.
_VARIABLE = r"(?<![A-Za-z'’])[a-z](?![A-Za-z'’])"
_TERM_END = rf"(?:[\d)\]}}%°α-ω]|{_VARIABLE}|\bpi|\\(?:infty|theta|alpha|beta))"
_TERM_START = rf"(?:[(α-ω√]|\\[a-z]|pi\b|(?!a ){_VARIABLE})"
_FUNCTION = r"(?:\b(?:sqrt|cbrt|log|ln|exp|sin|cos|tan)(?![a-z])|[√∛∜])"
_OPERATOR = r"(?:[×÷·⋅±∓≤≥≠]|\\(?:times|cdot|div|pm|mp|[lgn]eq?|[lg]t|[bp]?mod|choose|over|cup)(?![A-Za-z]))"
_SYMBOL = r"\\(?:pi|theta|alpha|beta|gamma|lambda|omega|phi|sigma|sqrt|frac|binom|log|ln|sin|cos|tan|vec|hat)"
_MATH_END = r" ?(?:[$}]|\\[)\]])"

# A hyphen is a sign where nothing stands right before it. Apart from its number it may be a bullet or a dash,
# unless it opens the text, a formula or the answer.
_SIGN = re.compile(
    rf"(?:(?<![A-Za-z\d)\]}}%°-])-|− ?|\b(?i:minus|negative) "
    rf"|(?P<opening>\A|[=({{\[]|(?<!\S)\$|\$(?=-)|\bis|####) ?- )"
    rf"(?:\\boxed\{{|\*\*|\(|{_CURRENCY} ?)*\Z"
)
# The start of a range or a score, as the `10-` of `10-20`.
_RANGE_START = re.compile(rf"(?<![\d.^/-])(?P<start>{_DECIMAL})[%°]?(?P<dash>-|--| - | -- ){_CURRENCY}?\Z")
# Text that makes the number after it an exponent, an index, an operand or an argument.
_EXPRESSION_BEFORE = re.compile(
    "(?:"
    + "|".join(
        (
            r"\^",
            rf"{_TERM_END}_",
            _OPERATOR,
            rf"{_FUNCTION}(?:\[\d+\]|_\w+)?",
            r"\\(?!boxed|fbox|text|math)[A-Za-z]+\{(?:[^{}]*\}\{)?",
            r"\}\{",
            rf"{_TERM_END}(?: ?[+/<>]=?|\*\*?| \*\*? (?![*])| (?:plus|times|mod|divided by|to the power of) )",
            r"[A-Za-z] \+ ",
            r"[\d)] ?x(?![A-Za-z])",
            r"(?:[\d)]|(?<![A-Za-z\\])[A-Za-z])\(",
        )
    )
    + rf")[ ({{]*{_CURRENCY}?\Z|\d[:.]\Z"
)
_SUBTRACTION = re.compile(rf"{_TERM_END} ?(?:[-−]|minus) ?[({{]*{_CURRENCY}?\Z")
# Text that makes the number before it a base, an operand, a coefficient or a repeating decimal.
_EXPRESSION_AFTER = re.compile(
    "|".join(
        (
            r"[)}]* ?\^",
            r"_[{\w]",
            rf"\)* ?(?:{_OPERATOR}|[+<>]=?|[-−*]|/(?! ?[dghlms]\b)) ?{_TERM_START}",
            rf" ?(?:{_FUNCTION}|pi\b|(?!μ)[α-ω](?![α-ω])|{_SYMBOL})",
            r"(?:[abeijknqruvwxyz]|xy|ab)(?![A-Za-z])",
            rf"[cdfpt]{_MATH_END}| [xyzn](?:{_MATH_END}|\.?\Z)",
            r"\([a-z]\b",
            rf"!{_MATH_END}",
            r"\.\d*\\(?:overline|bar|dot)|\\(?:overline|bar|dot)",
            rf", ?[-−+]?(?:{_VARIABLE}|∞) ?[)\]]",
        )
    )
)
# A formula without digits, which would be the answer in place of any number before it.
_LATER_EXPRESSION = re.compile(r"\\(?:boxed|fbox|frac|sqrt|pi|infty|end\{[a-z]*matrix)(?![A-Za-z])|[√∞]")
# Together, these two surround the last number of a tuple or a set.
_LIST_ITEM = re.compile(rf"{_TERM_END} ?(?:,|,? (?:or|and)) ?\Z")
_LIST_END = re.compile(rf"{_MATH_END}| ?(?:[)\]]|\\\}})")
_SEPARATORS = re.compile(r"(?:[-−+ ,;.$]|or|and|[a-z] ?=)*")
_ONLY_SIGN = re.compile(rf"(?:{_CURRENCY} ?)?(?:\+|(?P<minus>[-−]))? ?(?:{_CURRENCY} ?)?")

# What stands before a number that is given as the answer.
_FINAL_MARK = re.compile(r"(?:\A|####|answer(?: is)?:?|\\boxed\{)[^\w\n]*\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Quantity:
    """An exact number, and whether it was written as a percentage. The `value` of 50% is 50."""

    value: Fraction
    is_percentage: bool = False

    def equals(self, other: "Quantity") -> bool:
        """Return whether two answers agree. 50% equals 0.5, and also 50, as a question for a percentage is answered."""
        if self.is_percentage == other.is_percentage:
            return self.value == other.value
        percentage, plain = (self, other) if self.is_percentage else (other, self)
        return plain.value in (percentage.value, percentage.value / 100)

    def __str__(self) -> str:
        """Write the number as a decimal where that is exact, and otherwise as a fraction."""
        with localcontext(prec=4 * _MAX_NUMBER_CHARS):
            decimal = Decimal(self.value.numerator) / self.value.denominator
        text = f"{decimal:f}" if decimal == self.value else str(self.value)
        return f"{text}%" if self.is_percentage else text


@dataclass(frozen=True)
class _NumberInText:
    """A number as it is written, with the normalized text on either side of it."""

    before: str
    digits: str
    after: str
    quantity: Quantity | None
    """None where the number is only a part of an expression."""


def last_number(text: str) -> Quantity | None:
    """Return a text's last number, or None if it has none or that is only a part of an expression like `2^{10}`."""
    number = _find_last_number(text)
    return number.quantity if number else None


def only_number(text: str) -> Quantity | None:
    """Return the value of a formula that is one number and nothing more, or else None.

    Unlike in prose, a dash in a formula is always a sign, and `3,5` is a list.
    """
    normalized = _normalized(text).strip()
    number = _NUMBER.search(normalized)
    if not number or (number["comma"] and "{,}" not in text):
        return None
    sign = _ONLY_SIGN.fullmatch(normalized[: number.start()])
    after = normalized[number.end() :].strip()
    value = _unsigned_value(number)
    if not sign or value is None or after not in ("", "%", "°"):
        return None
    return Quantity(-value if sign["minus"] else value, is_percentage=after == "%")


def ends_in_expression(text: str) -> bool:
    """Return whether a text has numbers, and its last one is only a part of an expression."""
    number = _find_last_number(text)
    return number is not None and number.quantity is None


def is_list(text: str) -> bool:
    """Return whether a text is several numbers and nothing more, as `1,-2` and `x = 2 or x = 3` are."""
    rest, count = _NUMBER.subn("", _normalized(text).strip())
    return count > 1 and bool(_SEPARATORS.fullmatch(rest)) and bool(re.search("[,;]|or|and", rest))


def are_quantities(answers: Sequence[str]) -> bool:
    """Return whether `last_number` suits these answers: each is a number or is marked as ending in one, and no code.

    A code, such as a ZIP code or a phone number, is known by a leading zero or plus, or by a width that all share.
    """
    widths = set()
    for answer in answers:
        number = _find_last_number(answer)
        if number is None or number.quantity is None:
            return False
        has_words_after = re.search(r"\w", _PERCENT.sub("", number.after))
        begins_like_code = re.match(r"0\d", number.digits) or number.before.strip() == "+"
        if has_words_after or begins_like_code or not _FINAL_MARK.search(number.before):
            return False
        is_bare = number.digits.isdigit() and not number.before.strip()
        widths.add(len(number.digits) if is_bare else 0)
    if len(widths) == 1:
        return widths.pop() < _MIN_CODE_DIGITS
    return bool(widths)


def _find_last_number(text: str) -> _NumberInText | None:
    """Find the last number in a text, and work out its value with any sign, scale word and per cent sign."""
    text = _normalized(text)
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[-1]
    before = text[max(0, number.start() - _CONTEXT_CHARS) : number.start()]
    after = text[number.end() :]
    value = _unsigned_value(number)
    is_fraction = not (number["decimal"] or number["comma"])
    if value is None or _is_in_expression(before, after, value, is_fraction):
        return _NumberInText(before, number[0], after, None)
    if _SIGN.search(before) and not _RANGE_START.search(before):
        value = -value
    if scale := _SCALE.match(after):
        value *= SCALES[scale[1].lower()]
    quantity = Quantity(value, is_percentage=bool(_PERCENT.match(after)))
    return _NumberInText(before, number[0], after, quantity)


def _normalized(text: str) -> str:
    """Rewrite a text so that each way of writing numbers has one spelling, and digits that are no number are gone."""
    # NFKC would join a raised digit or a fraction to the digits before it, and make a separator of a Chinese comma.
    text = re.sub(f"[{_SUPERSCRIPTS}]{{1,9}}[⁄/][₀-₉]+|[¼-¾⅐-⅞]", r" \g<0>", text)
    text = re.sub(f"(?<![{_SUPERSCRIPTS}])[{_SUPERSCRIPTS}]++(?![⁄/][₀-₉])", r"^{\g<0>}", text)
    text = re.sub("(?<![⁄/₀-₉])[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("([-−–]) (?=[¼-¾⅐-⅞])", r"\1", text)
    text = unicodedata.normalize("NFKC", re.sub("[，：]", r"\g<0> ", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _unsigned_value(number: re.Match[str]) -> Fraction | None:
    """Return the value of a match of `_NUMBER`, or None if it only looks like a number, as `1/0` does."""
    if len(number[0]) > _MAX_NUMBER_CHARS:
        return None
    if number["decimal"]:
        return _parse_decimal(number["decimal"])
    if number["comma"]:
        return _parse_decimal(number["comma"].replace(".", "").replace(",", "."))
    denominator = _parse_decimal(number["bottom"] or number["latex_bottom"])
    if not denominator:
        return None
    fraction = _parse_decimal(number["top"] or number["latex_top"]) / denominator
    if not number["whole"]:
        return fraction
    is_mixed_number = 0 < fraction < 1
    return _parse_decimal(number["whole"]) + fraction if is_mixed_number else None


def _parse_decimal(digits: str) -> Fraction:
    """Return the exact value of a decimal that may have separators between its thousands."""
    return Fraction(Decimal(re.sub("[,'’ ]", "", digits).replace("−", "-")))


def _is_in_expression(before: str, after: str, value: Fraction, is_fraction: bool) -> bool:
    """Return whether the text `before` and `after` a number makes it only a part of a formula or of a tuple."""
    if _EXPRESSION_AFTER.match(after) or _LATER_EXPRESSION.search(after):
        return True
    range_start = _RANGE_START.search(before)
    if range_start and not is_fraction and not re.match(_MATH_END, after):
        # "5-3" is a score, and "3-5" and "3 - 5" are ranges, but "5 - 3" is a subtraction.
        is_range = " " not in range_start["dash"] or _parse_decimal(range_start["start"]) < value
        return not is_range or bool(_EXPRESSION_BEFORE.search(before[: range_start.start()]))
    if _SUBTRACTION.search(before):
        return True
    before_sign = _SIGN.sub(r"\g<opening>", before)
    if _LIST_ITEM.search(before_sign) and _LIST_END.match(after):
        return True
    return bool(_EXPRESSION_BEFORE.search(before_sign))
