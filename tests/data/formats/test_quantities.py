import random
import time
from fractions import Fraction

import pytest

from outlast.data.formats.quantities import are_quantities, ends_in_expression, last_number

READINGS = {
    "plain": {
        "9 * 2 = $<<9*2=18>>18\n#### 18": "18",
        "9 * 2 = <<9*2=18>>18 eggs": "18",
        "72.00 clips": "72",
        "1,2,3": "3",
        "about .5": "0.5",
        "so...7": "7",
        "It is 5!": "5",
        "**Answer:** **42**.": "42",
        "**Option A** 42": "42",
        "* 42": "42",
        "It is __42__.": "42",
        "<answer>42</answer>": "42",
        '{"total": 42}': "42",
        "x = 42": "42",
        "x -> 42": "42",
        r"x \approx 4.2": "4.2",
        r"\[ 6 \times 7 = \boxed{42} \]": "42",
        r"\boxed{\textbf{42}}": "42",
        r"$\boxed{x = 42}$": "42",
        "42 is the value of $x_1$": "42",
        "(that is, 42)": "42",
        "答案是４２。": "42",
        "12+6=18，18个": "18",
        "+7": "7",
        "1.5e-3": "0.0015",
        "2.5 million people": "2500000",
        "the 3rd": "3",
        r"the 3^{\text{rd}}": "3",
    },
    "separators": {
        "It costs $1,200.50.": "1200.5",
        r"\boxed{9{,}100}": "9100",
        r"$\$1{,}234{,}567.5$": "1234567.5",
        r"9,\!100": "9100",
        r"9\,100": "9100",
        "9\u202f100": "9100",
        "400 000": "400000",
        "1,00,000": "100000",
        "9'100": "9100",
        "3,5 kg": "3.5",
        r"3{,}14": "3.14",
        "1.234,56": "1234.56",
        "in 2020 100 came": "100",
    },
    "fractions": {
        "3/8": "0.375",
        "2 / 6.": "1/3",
        r"\boxed{\frac{1}{3}}": "1/3",
        r"$\dfrac{ 2 }{ 3 }$": "2/3",
        r"\tfrac12": "0.5",
        r"\frac{1{,}000}{3}": "1000/3",
        r"{1 \over 3}": "1/3",
        r"\left(\frac{1}{3}\right)": "1/3",
        "⅔": "2/3",
        "1⁄3": "1/3",
        "¹¹⁄₁₂": "11/12",
        "2½ cups": "2.5",
        "2 1/2": "2.5",
        "2 and 1/2": "2.5",
        r"2\frac{1}{2}": "2.5",
        "-2 1/2": "-2.5",
        "-½": "-0.5",
        r"-\frac{1}{3}": "-1/3",
        r"$- \frac{1}{3}$": "-1/3",
        r"\frac{-1}{3}": "-1/3",
    },
    "signs": {f"down to {sign}5.": "-5" for sign in "-−–‒‐‑—﹣－➖"}
    | {
        "a loss of -$5": "-5",
        "a loss of $-5": "-5",
        r"$-\$5$": "-5",
        "−€5": "-5",
        "**-5**": "-5",
        "x=-5": "-5",
        "x = − 5": "-5",
        r"\boxed{-5}": "-5",
        r"-\boxed{5}": "-5",
        r"\boxed{ - 5}": "-5",
        r"\boxed{-\,5}": "-5",
        r"so \[ - 5 \]": "-5",
        "so $ - 5$": "-5",
        "#### - 5": "-5",
        "- 5": "-5",
        "negative 5": "-5",
        "from 3 to -5": "-5",
        "-0": "0",
    },
    "hyphens": {
        "10-3": "3",
        "pages 10–12": "12",
        "10 - 12 days": "12",
        "$10-$12": "12",
        "COVID-19": "19",
        "the answer—5": "5",
        "Total:\n- 5": "5",
        "Answer - 5": "5",
        "a 5-year plan": "5",
    },
    "units": dict.fromkeys(
        [
            *("7 cm²", "7 cm^2", "7cm^{2}", "7 m^3.", "7 m2", "7 cm**2", "7 cm<sup>2</sup>", "7 cm$^2$", "7 ㎡"),
            *("7 m/s^2", "7 s^{-1}", "7 m s⁻¹", "7 kg/m³", "7 units^2", "$7/hour", "7/h", "7 kg of CO2", "7 μm"),
            *("7 logs", "7 pies", "7m", "7 a day"),
            *(r"\boxed{7}\text{ m}^3", r"7\,\mathrm{cm}^{2}", r"7 \text{ cm^2}", r"7^\circ", r"7^{\circ}C", "7°"),
            *(r"7 \text{ m}/\text{s}^2", r"7 \, \text{kg} \cdot \text{m}^2", r"\boxed{7 \text{ cm}^2}"),
        ],
        "7",
    ),
    "percentages": {"12.5%": "12.5%", r"$12\%$": "12%", "12 percent": "12%"},
}
EXPRESSIONS = [
    *("2^{10}", "2^10", "2**10", "2¹⁰", "2^{-1}", "2^n", "x^2", "3x^2", "e^{2}", "x²", "(1/2)^n", "1010_2"),
    *(r"3\sqrt{2}", r"\sqrt2", r"\sqrt[3]{2}", "√2", "sqrt(2)", r"\frac{\sqrt{3}}{2}", r"\sqrt{2}/2", r"\sqrt{2}-1"),
    *(r"2\pi", "2π", "2 pi", r"\frac{\pi}{2}", r"\pi/2", r"\frac{2}{x}", "2/x", r"\frac{x+1}{2}", r"\frac{1}{2}\pi"),
    *("2x", "x + 1", "2x-1", "1 - x", "3 + 4i", "3 + 4", "3*4", "3 * 4", "3 x 4", "10 - 3", "10−3", r"\boxed{3-10}"),
    *(r"3 \times 10^{8}", r"\pm 3", "±3", "x < 3", r"x \le -3", r"\log 2", r"\ln(2)", r"\binom{5}{2}", "$5!$", "f(2)"),
    *("(1, 2)", "(1,2)", "[0, -5]", r"(5, \infty)", r"\boxed{1, 2}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"),
    *(r"2\lambda", "$2t$", "$2 x$", r"\boxed{2 \text{ or } 3}", "2^{- 1}"),
    *("3:45", "1/2/2020", "2020-01-15", "1.2.3", "1/0", r"0.\overline{3}", r"Of 2 roots, \boxed{\pi}"),
]


@pytest.mark.parametrize("kind", READINGS)
def test_the_last_number_is_read_as_people_write_it(kind):
    assert {text: str(last_number(text)) for text in READINGS[kind]} == READINGS[kind]


@pytest.mark.parametrize("frame", ["{}", "After 4 steps, the answer is {}.", "So $\\boxed{{{}}}$"])
def test_no_digit_of_an_expression_is_taken_for_its_value(frame):
    texts = [frame.format(each) for each in EXPRESSIONS]
    assert [text for text in texts if last_number(text) or not ends_in_expression(text)] == []


def test_a_text_without_digits_has_no_number_and_no_expression():
    assert last_number("none") is None and not ends_in_expression("none")


def test_every_way_to_write_a_fraction_has_its_value_and_no_other():
    generator = random.Random(0)
    forms = ["{sign}{top}/{bottom}", "{sign}\\frac{{{top}}}{{{bottom}}}", "\\dfrac{{{sign}{top}}}{{{bottom}}}"]
    frames = ["{}", "Of 12 tries, it is {}.", "$\\boxed{{{}}}$", "**{}** cm^2"]
    for _ in range(500):
        sign = generator.choice(["", "-", "−"])
        top, bottom = generator.randint(1, 5000), generator.randint(1, 99)
        written = f"{top:,}".replace(",", generator.choice(["", ",", "{,}"]))
        text = generator.choice(frames).format(generator.choice(forms).format(sign=sign, top=written, bottom=bottom))
        assert last_number(text).value == Fraction(-top if sign else top, bottom), text


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [("50%", "50", True), ("50%", "1/2", True), ("50%", "0.5%", False), ("5%", "500", False), ("1/3", "0.33", False)],
)
def test_quantities_are_equal_by_value(one, other, are_equal):
    assert last_number(one).equals(last_number(other)) == last_number(other).equals(last_number(one)) == are_equal


def test_a_model_that_repeats_itself_is_read_quickly():
    began = time.process_time()
    for piece in ("1", "1,", "111 ", "111,", "11,", " ", "a", "{", "\\frac{", "-", "²", "1/", "(", "1e999"):
        for text in (piece * 2000, "1" + piece * 2000, piece * 2000 + "1"):
            str(last_number(text))
    assert time.process_time() - began < 5


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["7", "-12", "1,200.50", "3/4", "$5", "12%"], True),
        (["3 + 4 = 7\n#### 7", "The answer is 12.", r"So $\boxed{\frac{1}{2}}$."], True),
        (["1999", "2004"], True),
        (["12", "54321"], True),
        (["94110", "10027", "60614"], False),
        (["2139", "02139"], False),
        (["94110-1234", "10027"], False),
        (["+14155550100", "+442079460000"], False),
        (["7", "2^{10}"], False),
        (["Room 7", "12 High Street"], False),
        ([], False),
    ],
)
def test_codes_and_names_are_no_quantities(answers, expected):
    assert are_quantities(answers) == expected
