from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.errors import InputError
from outlast.evals import matches, math_answers
from outlast.evals.results import Scored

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
]


def is_right(answer, prediction):
    return matches.judge_one("math", prediction, answer, "rows.jsonl:1", "match")["correct"]


def test_expressions_are_compared_by_value_in_any_thread():
    with ThreadPoolExecutor(2) as threads:
        verdicts = dict(zip(EQUAL + UNEQUAL, threads.map(lambda pair: is_right(*pair), EQUAL + UNEQUAL), strict=True))
    assert [pair for pair, verdict in verdicts.items() if verdict != (pair in EQUAL)] == []


def test_a_comparison_that_runs_out_of_time_is_counted_and_the_next_one_is_made(monkeypatch):
    match = matches.Math([("rows.jsonl:1", "2^{10}")], "match")
    scored = Scored(rows=[{"prediction": "9^{9^{9^{9^9}}}"}])
    with monkeypatch.context() as patch:
        patch.setattr(math_answers, "PATIENCE_SECONDS", 0.3)
        match.score(scored)
    assert scored.metrics == {"accuracy": 0, "timed_out": 1} and "1 of 1 answers could not be" in scored.notes[0]
    assert is_right("2^{10}", "4^5")


def test_a_reply_without_mathematics_is_refused():
    with pytest.raises(InputError, match=r"rows\.jsonl:1: the answer holds no expression"):
        is_right("It cannot be known.", "1")
