"""Numbers as people and models write them: the last one in a text, by its value."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, localcontext
from fractions import Fraction

_LONGEST_NUMBER = 1000
_CONTEXT = 80
"""How many characters before a number can make it a part of an expression."""
_SHORTEST_CODE = 5
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ"
_UNIT = r"(?:[kcdmnµμ]?m|[mµμ]?s|ft|in|yd|mi|km|k?g|hr?|sec|min|mol|m?L|K|Hz)"
_EXPONENT = r"(?: ?\^ ?|\*\*)(?:[-−]?\d|\{ ?[-−]?\d ?\}|\([-−]?\d\))(?!\d)"
_CURRENCY = r"[$€£¥₹₩₽]"

# Applied in order. They leave one way to write each thing, and take out the digits that are no number.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[➖˗]", "−"),
        (r"[‐‑‒–—―]", "-"),
        (r"[⁄∕]", "/"),
        (r"<sup>([^<>]*)</sup>", r"^{\1}"),
        (r"</?[A-Za-z_]+>", " "),
        (r"(?<![\w})\]])__?([^_\n]+)__?(?!\w)", r"\1"),  # Markdown's emphasis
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
        (rf"(?<![A-Za-z\\])({_UNIT}|[A-Za-z]{{4,}})\$?{_EXPONENT}", r"\1"),
        (rf"(?<![A-Za-z\\])({_UNIT})[23](?![\d.,]?\d)", r"\1"),  # 54 cm2
        (r"(?<![A-Za-z\\])([A-Za-z]+)_(?:\d+|\{\d+\})", r"\1"),  # x_1
        (r"\b(?:CO2|H2O|O2|[23]D)\b", "it"),
        (r"\\(?:[dtcs]|nice)?frac ?(?:(\d)|\{ ?([^{}]*?) ?\}) ?(?:(\d)|\{ ?([^{}]*?) ?\})", r"\\frac{\1\2}{\3\4}"),
        (r"(?<![\d.])(\d+) ?\\over ?(\d+)", r"\1/\2"),
    )
]

_WHOLE = r"(?:[1-9]\d{0,2}(?:(?:,\d\d){0,4}(?:,\d{3})++|(?:[ ]\d{3}){1,6}(?!/)|(?:['’]\d{3})++)(?!\d)|\d++)"
_DECIMAL = rf"(?:{_WHOLE}(?:\.\d++)?|(?<![A-Za-z\d.])\.\d+)"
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
_BOTH_ENDS = re.compile(rf"(?<![\d.^/-])(?P<start>{_DECIMAL})[%°]?(?P<dash>-|--| - | -- ){_CURRENCY}?\Z")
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
_LATER_EXPRESSION = re.compile(r"\\(?:boxed|fbox|frac|sqrt|pi|infty|end\{[a-z]*matrix)(?![A-Za-z])|[√∞]")
_LIST_ITEM = re.compile(rf"{_TERM_END} ?(?:,|,? (?:or|and)) ?\Z")
_LIST_END = re.compile(rf"{_MATH_END}| ?(?:[)\]]|\\\}})")
_SEPARATORS = re.compile(r"(?:[-−+ ,;.$]|or|and|[a-z] ?=)*")
_ONLY_SIGN = re.compile(rf"(?:{_CURRENCY} ?)?(?:\+|(?P<minus>[-−]))? ?(?:{_CURRENCY} ?)?")

_FINAL_MARK = re.compile(r"(?:\A|####|answer(?: is)?:?|\\boxed\{)[^\w\n]*\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    is_percentage: bool = False

    def equals(self, other: "Quantity") -> bool:
        """50% equals 0.5, and also 50, which is how a question that asks for a percentage is answered."""
        if self.is_percentage == other.is_percentage:
            return self.value == other.value
        percentage, plain = (self, other) if self.is_percentage else (other, self)
        return plain.value in (percentage.value, percentage.value / 100)

    def __str__(self) -> str:
        """A decimal where one is exact, and otherwise a fraction."""
        with localcontext(prec=4 * _LONGEST_NUMBER):
            decimal = Decimal(self.value.numerator) / self.value.denominator
        text = f"{decimal:f}" if decimal == self.value else str(self.value)
        return f"{text}%" if self.is_percentage else text


@dataclass(frozen=True)
class _Found:
    before: str
    digits: str
    after: str
    quantity: Quantity | None
    """None where the number is only a part of an expression."""


def last_number(text: str) -> Quantity | None:
    """None if the text has no number, or if its last one is only a part of an expression, such as `2^{10}`."""
    found = _find(text)
    return found.quantity if found else None


def only_number(text: str) -> Quantity | None:
    """The value of a formula that is one number and nothing more. There a dash is a sign, and `3,5` is a list."""
    normalized = _normalized(text).strip()
    number = _NUMBER.search(normalized)
    if not number or (number["comma"] and "{,}" not in text):
        return None
    sign = _ONLY_SIGN.fullmatch(normalized[: number.start()])
    after = normalized[number.end() :].strip()
    value = _value(number)
    if not sign or value is None or after not in ("", "%", "°"):
        return None
    return Quantity(-value if sign["minus"] else value, is_percentage=after == "%")


def ends_in_expression(text: str) -> bool:
    """Whether the text has digits, and yet no last number."""
    found = _find(text)
    return found is not None and found.quantity is None


def is_list(text: str) -> bool:
    """Whether the text is several numbers and nothing more, as `1,-2` and `x = 2 or x = 3` are."""
    rest, count = _NUMBER.subn("", _normalized(text).strip())
    return count > 1 and bool(_SEPARATORS.fullmatch(rest)) and bool(re.search("[,;]|or|and", rest))


def are_quantities(answers: Sequence[str]) -> bool:
    """Whether `last_number` suits these answers: each is a number, or is marked as ending in one, and none is a code.

    A code, such as a ZIP code or an account's number, is known by a leading zero, or by the width that all share.
    """
    widths = set()
    for answer in answers:
        found = _find(answer)
        if found is None or found.quantity is None or re.search(r"\w", _PERCENT.sub("", found.after)):
            return False
        if not _FINAL_MARK.search(found.before) or re.match(r"0\d", found.digits) or found.before.strip() == "+":
            return False
        is_bare = found.digits.isdigit() and not found.before.strip()
        widths.add(len(found.digits) if is_bare else 0)
    return len(widths) > 1 or (len(widths) == 1 and widths.pop() < _SHORTEST_CODE)


def _find(text: str) -> _Found | None:
    text = _normalized(text)
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[-1]
    before = text[max(0, number.start() - _CONTEXT) : number.start()]
    after = text[number.end() :]
    value = _value(number)
    if value is None or _is_in_expression(before, after, value, is_fraction=not (number["decimal"] or number["comma"])):
        return _Found(before, number[0], after, None)
    if _SIGN.search(before) and not _BOTH_ENDS.search(before):
        value = -value
    scale = _SCALE.match(after)
    if scale:
        value *= SCALES[scale[1].lower()]
    quantity = Quantity(value, is_percentage=bool(_PERCENT.match(after)))
    return _Found(before, number[0], after, quantity)


def _normalized(text: str) -> str:
    # NFKC would join a raised digit or a fraction to the digits before it, and make a separator of a Chinese comma.
    text = re.sub(f"[{_SUPERSCRIPTS}]{{1,9}}[⁄/][₀-₉]+|[¼-¾⅐-⅞]", r" \g<0>", text)
    text = re.sub(f"(?<![{_SUPERSCRIPTS}])[{_SUPERSCRIPTS}]++(?![⁄/][₀-₉])", r"^{\g<0>}", text)
    text = re.sub("(?<![⁄/₀-₉])[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("([-−–]) (?=[¼-¾⅐-⅞])", r"\1", text)
    text = unicodedata.normalize("NFKC", re.sub("[，：]", r"\g<0> ", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _value(number: re.Match[str]) -> Fraction | None:
    """None for what only looks like a number, such as `1/0`."""
    if len(number[0]) > _LONGEST_NUMBER:
        return None
    if number["decimal"]:
        return _decimal(number["decimal"])
    if number["comma"]:
        return _decimal(number["comma"].replace(".", "").replace(",", "."))
    bottom = _decimal(number["bottom"] or number["latex_bottom"])
    if not bottom:
        return None
    fraction = _decimal(number["top"] or number["latex_top"]) / bottom
    if not number["whole"]:
        return fraction
    return _decimal(number["whole"]) + fraction if 0 < fraction < 1 else None


def _decimal(digits: str) -> Fraction:
    return Fraction(Decimal(re.sub("[,'’ ]", "", digits).replace("−", "-")))


def _is_in_expression(before: str, after: str, value: Fraction, is_fraction: bool) -> bool:
    if _EXPRESSION_AFTER.match(after) or _LATER_EXPRESSION.search(after):
        return True
    ends = _BOTH_ENDS.search(before)
    if ends and not is_fraction and not re.match(_MATH_END, after):
        # Two numbers around a dash are a range or a score. With spaces they are a difference, unless they rise.
        is_range = " " not in ends["dash"] or _decimal(ends["start"]) < value
        return not is_range or bool(_EXPRESSION_BEFORE.search(before[: ends.start()]))
    if _SUBTRACTION.search(before):
        return True
    unsigned = _SIGN.sub(r"\g<opening>", before)
    if _LIST_ITEM.search(unsigned) and _LIST_END.match(after):
        return True
    return bool(_EXPRESSION_BEFORE.search(unsigned))
