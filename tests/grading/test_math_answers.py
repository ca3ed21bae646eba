from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.errors import InputError
from outlast.grading import matches, math_answers, math_equality
from outlast.grading.matches.base import Reference
from outlast.grading.results import EvalResult

EQUAL = [
    ("2^{10}", "1024"),
    ("2^{10}", "After 3 steps we get 2**10."),
    ("1024", "2¹⁰"),
    (r"3\sqrt{2}", r"The answer is $\sqrt{18}$."),
    (r"3\sqrt{2}", "It is 3√2"),
    (r"3\sqrt{2}", "**3*sqrt(2)**"),
    (r"So $x = \boxed{\frac{\pi}{2}}$.", r"\(0.5\pi\)"),
    (r"\frac{\pi}{2}", "<answer>pi/2</answer>"),
    ("x^2 + 2x + 1", r"First \boxed{3}, no: \boxed{(x+1)^2}"),
    ("x^2 + 2x + 1", "Thus (x + 1)^2."),
    ("y = 2x + 1", "$$y = 1 + 2x$$"),
    ("x = 5", "5"),
    ("x = 1 or x = 4", "$x = 4$ and $x = 1$"),
    ("5", "The answer is 5, since $x$ is odd. Check the answer: it works."),
    ("(0.5, 2.25)", r"(\frac{1}{2}, \frac{9}{4})"),
    ("0.5x + 0.25", "x/2 + 1/4"),
    (r"\{1, 2\}", r"\boxed{2, 1}"),
    ("1, 2", "The roots are 2, 1."),
    ("(1, 2)", r"$\left( 1,2 \right)$"),
    (r"[0, \infty)", r"\boxed{[0,\infty)}"),
    (r"1.5 \times 10^{-8}", "1.5e-8"),
    (r"\sqrt{3 + 2\sqrt{2}}", r"1 + \sqrt{2}"),
    ("It costs $3 + $4 = <<3+4=7>>$7.\n#### 7", "She pays $3 and $4, so $7 in all."),
    ("54", "The area is 54 cm^2."),
    ("54", "The area is 6 x 9 = 54 cm^2."),
    (r"\frac{3}{2}", "1 1/2"),
    ("2^{-1}", "50%"),
    (r"\boxed{\text{Evelyn}}", "The answer is Evelyn."),
    *(("3,5", found) for found in (r"\boxed{3, 5}", r"\boxed{5,3}", "The answer is 5,3.", "They are 3 and 5.")),
    *(("1,-2", found) for found in (r"\boxed{-2, 1}", "So we get 1,-2", "The roots are $1$, $-2$.", "$-2$ or $1$")),
    *(("-3", found) for found in (r"\boxed{- 3}", r"\boxed{-\,3}", r"\boxed{ - 3 }", "- 3", "Thus $- 3$.")),
    *(("5", rf"\boxed{{5{unit}}}") for unit in (" m", "cm", " apples", " km/h", r"\,\mathrm{m/s^2}", r"^\circ C")),
    *(
        ("5", found)
        for found in ("The answer is 5!", "Answer:\n- 5", "答案是5。", "__5__", "So 5", "5 m.", "Total = 5")
    ),
    *(("5", found) for found in (r"\boxed{\textbf{(B) } 5}", r"\boxed{\text{5 cm}}", "1+1=2\n2+3=5", "2+3=<<2+3=5>>5")),
    (r"-\frac{1}{2}", r"\boxed{- \frac{1}{2}}"),
    *(("5", found) for found in (r"So $\boxed 5$.", "The answer is...5", r"\boxed{x \approx 5}")),
    *(("5", f"The answer is {found}") for found in ("5 ✅", "**5** kg", "5 €", "(B) 5", "5th", "5 kW", "-> 5", "5,")),
    *(("5", rf"\boxed{{{found}}}") for found in ("5.", r"5^{\text{th}}", r"\text{Answer: } 5", r"5\,\Omega")),
    (r"1,000\pi", r"\boxed{1000\pi}"),
    ("p - q", r"\boxed{-q + p}"),
    ("abc + 1", r"\boxed{1 + cab}"),
    ("2m", r"\boxed{2 m}"),
    ("120", r"\boxed{5!}"),
    (r"0.1\overline{6}", r"\boxed{\frac16}"),
    ("52_8", r"\boxed{52_{8}}"),
    (r"10,\!080", r"\boxed{10080}"),
    ("1200", r"\boxed{x = 1,200}"),
    ("9 * 2 = 18", "18"),
    ("3.5", r"\boxed{3{,}5}"),
    ("1,2.5", r"\boxed{\frac52, 1}"),
    ("2500000", r"\boxed{2.5 \text{ million dollars}}"),
    ("50", r"\boxed{50 \text{ percent}}"),
    (r"2\sqrt{3}", r"\boxed{\sqrt{12} \text{ cm}^2}"),
    (r"\text{4:30 p.m.}", r"\boxed{4:30 \text{ PM}}"),
    ("Yes, for 2 and for 3", r"\boxed{Yes, for 2 and for 3}"),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix} 2/2 \\ 2 \end{pmatrix}}"),
]
UNEQUAL = [
    *(("2^{10}", found) for found in ("2", "10", "2^{11}", "", "no idea", r"\boxed{2^{10}")),
    *(("2", found) for found in ("2^{10}", "2**10", "2¹⁰", r"3\sqrt{2}", "2 pi", "2x", "(1, 2)", r"\boxed{1, 2}")),
    (r"3\sqrt{2}", r"3\sqrt{5}"),
    (r"\frac{5}{8}", r"\frac{1}{8}"),
    ("2^{-100}", "2^{-99}"),
    ("0.0000001", "0.0000002"),
    (r"1.5 \times 10^{-20}", r"2.5 \times 10^{-20}"),
    ("(1, 2)", "(2, 1)"),
    ("[0, 1)", "[0, 1]"),
    ("x < 3", "x > 3"),
    ("x = 1, y = 2", "x = 5, y = 2"),
    ("2x + y = 5", "So 3x + y = 5."),
    ("x = 1 or x = 4", "$x = 3$ or $x = 4$"),
    ("4", "It is 3 or 4."),
    ("listen", "silent"),
    *(("5", found) for found in (r"\boxed{\text{not } 5}", r"\boxed{5 \text{ million}}", "The roots are 4 and 5")),
    *(("5", found) for found in (r"\boxed{5 \text{ or more}}", r"\boxed{5\mathrm{i}}", "So we get 4,-1,5")),
]
# No two of a family have the same value.
FAMILIES = [
    ("3", "- 3", r"\frac{1}{2}", r"- \frac{1}{2}", "3!"),
    ("2", "-2", "1.2", "1,2", "1,-2", r"1,\frac{1}{2}", "[-2,1]"),
    ("7", "3,5,7", "7,-7", r"5 \text{ or } 7", "3 and 7", "[3,7)"),
    ("3", "3m", "3t", "3h", "3ab", "3i"),
    ("p - q", "p + q", "abc + 1", "1"),
    ("x=1, y=3", "x=3, y=1", "3"),
    ("13", "6(7)", "(5)(8)"),
    ("x + 2", "x + 2 m"),
    ("52", "52_8", "52_9"),
    ("0", r"\frac{1}{2004!}", r"\frac{1}{2006!}", r"\frac{\pi}{10^{200}}"),
    ("0.3", r"0.\overline{3}"),
    ("12:00", "1:00", r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}"),
    (r"\infty", r"-\infty"),
]
REFERENCES = [reference for family in FAMILIES for reference in family]


def is_right(answer, prediction):
    return matches.judge_one("math", prediction, Reference("rows.jsonl:1", answer), "match")["correct"]


def test_expressions_are_compared_by_value_in_any_thread():
    with ThreadPoolExecutor(2) as threads:
        verdicts = dict(zip(EQUAL + UNEQUAL, threads.map(lambda pair: is_right(*pair), EQUAL + UNEQUAL), strict=True))
    assert [pair for pair, verdict in verdicts.items() if verdict != (pair in EQUAL)] == []


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family[-1])
def test_a_reference_is_right_for_itself_and_for_no_other(family):
    for reference in family:
        assert [other for other in family if is_right(reference, rf"So $\boxed{{{other}}}$.")] == [reference]


@pytest.mark.parametrize("frame", ["{}", "${}$", "Since 1 < 9, we are done.\n#### {}", "The answer is ${}$."])
def test_an_answer_without_words_is_read_whole(frame):
    assert [math_answers.final_expression(frame.format(reference)) for reference in REFERENCES] == REFERENCES


def test_a_model_that_repeats_itself_breaks_no_reading():
    for piece in ("1", "1,", "1 ", " m", " cm", "a", "{}", "\\text{a}", "-", "_", "1.", "=", "\n"):
        for text in ("0." + piece * 5000, piece * 5000 + "!"):
            latex = math_equality._to_latex(math_answers.final_expression(text) or text)
            assert math_equality._with_exact_fractions(latex, math_equality._as_plain_number(latex, "7")) != "7"


def test_a_comparison_that_runs_out_of_time_is_counted_and_the_next_one_is_made(monkeypatch):
    match = matches.make_match("math", [Reference("rows.jsonl:1", "2^{10}")], "match")
    scored = EvalResult(rows=[{"prediction": "9^{9^{9^{9^9}}}"}])
    with monkeypatch.context() as patch:
        patch.setattr(math_equality, "TIMEOUT_SECONDS", 0.3)
        match.score(scored)
    assert scored.metrics == {"accuracy": 0, "timed_out": 1} and "1 of 1 answers could not be" in scored.notes[0]
    assert is_right("2^{10}", "4^5")


def test_a_reply_without_mathematics_is_refused():
    with pytest.raises(InputError, match=r"rows\.jsonl:1: the answer holds no expression"):
        is_right("It cannot be known.", "1")
