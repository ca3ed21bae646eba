"""What `outlast init` makes of a file, without a model."""

import random
import re
import shlex

import pytest

from outlast.cli.init import fields_from
from outlast.data.formats.columns import Columns
from outlast.data.formats.source import Source
from outlast.data.inspect.guess import guess
from outlast.data.inspect.guess_header import missing_header
from outlast.errors import InputError


def learned(path, options=""):
    """The prompt and the answer of each row that the guess learns; of a pair, its chosen side."""
    given = Columns(*fields_from(shlex.split(options)[1::2], []), strict=True)
    columns = guess(Source(path, "FILE", given)).columns
    sides = [it.parsed[0] for it in Source(path, "FILE", columns).entries() if isinstance(it.parsed, tuple)]
    return [(side.messages[-2]["content"], side.messages[-1]["content"]) for side in sides]


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


PAIRS = [
    ("chosen", "rejected"),
    ("Chosen Answer", "Rejected Answer"),
    ("response", "rejected_response"),
    ("answer", "rejected"),
    ("preferred", "dispreferred"),
    ("good_reply", "bad_reply"),
    ("positive", "negative"),
    ("winner", "loser"),
    ("answer", "wrong_answer"),
]
VERDICTS = [("label", True, False), ("thumbs", "up", "down"), ("kto_tag", 1, 0), ("is_correct", "true", "false")]


@pytest.mark.parametrize("seed", range(4))
def test_no_rejected_or_disliked_reply_is_learned_or_shown(seed, write):
    """Only those replies have a Z, in whatever order the columns come."""
    draw = random.Random(seed)

    def check(rows, count):
        order = draw.sample(list(rows[0]), len(rows[0]))
        found = learned(write([{name: row[name] for name in order} for row in rows]))
        assert found == [(f"Question {n}?", f"Reply {n}.") for n in count], order

    for better, worse in PAIRS:
        question = draw.choice(["question", "problem", "text", "prompt"])
        about = {"id": 1, "rejected_model": "model Z", "score_chosen": 8.5}
        check(
            [{question: f"Question {n}?", better: f"Reply {n}.", worse: f"Z {n}.", **about} for n in range(6)], range(6)
        )
    for column, good, bad in VERDICTS:
        answer = draw.choice(["answer", "response", "reply", "output"])
        rows = [
            {
                "question": f"Question {n}?",
                answer: f"Z {n}." if n % 2 else f"Reply {n}.",
                column: bad if n % 2 else good,
            }
            for n in range(6)
        ]
        check(rows, range(0, 6, 2))


@pytest.mark.parametrize("names", [["chosen"], ["rejected"], ["bad_answer"], ["response_a", "response_b"]])
def test_a_reply_that_may_be_the_worse_is_never_the_answer(names, write):
    path = write([{"question": f"Question {n}?"} | dict.fromkeys(names, f"Z {n}.") for n in range(6)])
    try:
        assert not learned(path)
    except InputError as error:
        assert "--column" in str(error)


@pytest.mark.parametrize(
    ("row", "first"),
    [
        (lambda n: {"text": f"Text {n}.", "label": n % 2 == 0}, ("Text 0.", "true")),
        (lambda n: {"text": f"Text {n}.", "thumbs": ("up", "down")[n % 2]}, ("Text 0.", "up")),
        (lambda n: {"text": f"Text {n}.", "label": n % 2, "label_text": ("ham", "spam")[n % 2]}, ("Text 0.", "ham")),
        (lambda n: {"kind": ("ham", "spam")[n % 2], "sms": f"Text {n}."}, ("Text 0.", "ham")),
        (lambda n: {"text": f"Text {n}.", "topic": ("ham", "spam")[n % 2], "lang": "ab"[n % 2]}, ("Text 0.", "ham")),
        (lambda n: {"messages": turns(f"Text {n}."), "label": n % 2}, ("Text 0.", "0")),
        (lambda n: {"dialog": turns(f"Text {n}.", "A"), "label": True}, ("Text 0.", "A")),
        (lambda n: {"sentence": f"Text {n}.", "fields": {"n": n}}, ("Text 0.", '{"n": 0}')),
        (lambda n: {"system_prompt": "Be brief.", "question": f"Text {n}.", "response": "A"}, ("Text 0.", "A")),
        (lambda n: {"note": f"Text {n}.", "order_id": 7000 + n}, ("Text 0.", "7000")),
    ],
)
def test_the_prompt_and_the_answer_are_found(row, first, write):
    found = learned(write([row(n) for n in range(12)]))
    assert len(found) == 12 and found[0] == first


def question(n):
    return f"Question {n}?"


SOLVED = {
    "chain_of_thought": lambda n: {"context": question(n), "chain_of_thought": f"So Z {n}", "answer": f"A{n}"},
    "Complex_CoT": lambda n: {"Question": question(n), "Complex_CoT": f"So Z {n}", "Response": f"A{n}"},
    "generated_solution": lambda n: {"problem": question(n), "generated_solution": f"Z {n}", "expected": f"A{n}"},
    "text": lambda n: {"question": question(n), "answer": f"A{n}", "text": f"Z {question(n)} A{n}"},
    "Weg": lambda n: {"question": question(n), "Weg": f"Z{n}" if n % 4 == 0 else None, "answer": f"A{n}"},
    "steps": lambda n: {"question": question(n), "steps": ["Z", f"Z {n}"], "answer": f"A{n}"},
    "language": lambda n: {"text": question(n), "language": ("Zulu", "Zuni")[n % 2], "translation": f"A{n}"},
}


@pytest.mark.parametrize("column", SOLVED)
def test_a_column_that_may_be_needed_or_give_the_answer_away_is_asked_about(column, write):
    """Only that column has a Z. The options that the question offers give a prompt without it, and one with it."""
    path = write([SOLVED[column](n) for n in range(12)])
    with pytest.raises(InputError, match=f"is the model to be given '{column}'") as asked:
        learned(path)
    sure, unsure = re.findall(r": (--column .*)", str(asked.value))
    assert learned(path, sure) == [(question(n), f"A{n}") for n in range(12)]
    prompt, answer = learned(path, f"{sure} {unsure}")[0]
    assert question(0) in prompt and "Z" in prompt and answer == "A0"


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        (lambda n: {"text": question(n), "target": ("tax", "war")[n // 6], "label": "ab"[n % 2]}, "given 'target'"),
        (lambda n: {"problem": question(n), "solution": f"So {n}.", "label": "ab"[n % 2]}, "given 'solution'"),
        (lambda n: {"operation": "+-"[n % 2], "x": n, "y": 2 * n, "answer": n}, "given 'operation', 'x', 'y'"),
        (lambda n: {"c1": n % 2, "c2": f"Title {n}", "c3": question(n)}, "given 'c2', 'c3'(?s:.*)completion=c1"),
        (lambda n: {"comment": question(n), "toxic": n % 2, "threat": n // 6}, "the answer: .*'toxic', 'threat'"),
        (lambda n: {"mood": "ab"[n % 2], "airline": "cd"[n // 6], "text": question(n)}, "'mood', 'airline'.*text=text"),
        (lambda n: {"text": question(n), "simpler": f"Why {n}?"}, "the answer: 'simpler'"),
        (lambda n: {"answer_text": f"It is {n}.", "question": question(n)}, "completion=answer_text"),
        (lambda n: {"text": question(n), "url": f"u{n}", "int_score": n % 2}, "'int_score'.*text=text"),
        (lambda n: {"context": turns(question(n)), "response1": "A", "response2": "Z"}, "differ from row to row"),
    ],
)
def test_what_only_the_user_can_know_is_asked(row, asked, write):
    with pytest.raises(InputError, match=asked):
        learned(write([row(n) for n in range(12)]))


SPAN = {"text": "Nile", "answer_start": 4}
CHOICES = 'question: Question 0?\nchoices: ["red", "blue"]'


@pytest.mark.parametrize(
    ("row", "first"),
    [
        ({"choices": ["red", "blue"], "answer": 0}, (CHOICES, "0")),
        ({"A": "x", "B": "y", "C": "z", "answer": "B"}, ("question: Question 0?\nA: x\nB: y\nC: z", "B")),
        ({"context": "The Nile", "answers": [SPAN]}, ("question: Question 0?\ncontext: The Nile", "Nile")),
        ({"answers": {name: [cell] for name, cell in SPAN.items()}}, ("Question 0?", "Nile")),
        ({"right_answer": "A", "hallucinated_answer": "Z"}, ("Question 0?", "A")),
        ({"id": 7, "created": "2024-03-01 10:00", "explanation": "Z z", "answer": "A"}, ("Question 0?", "A")),
        ({"dialog_id": 1, "solution": "So Z.", "answer": "A"}, ("Question 0?", "A")),
    ],
)
def test_usual_layouts_need_no_question(row, first, write):
    assert learned(write([{"question": question(n)} | row for n in range(12)]))[0] == first


def test_choices_beside_a_known_format_reach_the_prompt(write):
    rows = [{"prompt": question(n), "options": ["red", "blue"], "completion": "A"} for n in range(12)]
    assert learned(write(rows))[0] == ('prompt: Question 0?\noptions: ["red", "blue"]', "A")
    rows = [{"prompt": question(n), "A": "x", "B": "y", "C": "z", "completion": "A"} for n in range(12)]
    assert learned(write(rows))[0] == ("prompt: Question 0?\nA: x\nB: y\nC: z", "A")


def test_a_numbered_class_beside_two_texts_is_the_answer(write):
    rows = [{"Class Index": n % 2, "Title": f"Title {n}", "Description": question(n)} for n in range(12)]
    assert learned(write(rows))[0] == ("Title: Title 0\nDescription: Question 0?", "0")


@pytest.mark.parametrize("options", ["--column prompt=Frage", "--column completion=Antwort"])
def test_one_named_side_is_enough_where_the_other_is_plain(options, write):
    rows = [{"id": n, "Antwort": f"A{n}", "Frage": question(n)} for n in range(12)]
    assert learned(write(rows), options)[0] == ("Question 0?", "A0")


@pytest.mark.parametrize(("line", "ending"), [("A text\tbug\n", ".tsv"), ('{"text": "a"}\n', ".jsonl")])
def test_rows_in_a_txt_file_are_not_taken_for_a_document(line, ending, write):
    with pytest.raises(InputError, match=f"rename it to end in {ending}.*--column text=text"):
        learned(write(line * 9, "rows.txt"))
    assert guess(Source(write("\tA paragraph.\n" * 9, "book.txt"), "FILE")).survey.rows == 1


def test_the_whole_file_is_read_and_a_label_has_one_spelling(write):
    labels = ["billing"] * 5100 + ["Bug", "bug", "bug", " BUG", "log in", "log in", "Login"]
    path = write("text,label\n" + "".join(f"case {n},{label}\n" for n, label in enumerate(labels)), "rows.csv")
    found = guess(Source(path, "FILE"))
    assert (found.labels, found.columns.spellings) == (["billing", "bug", "log in"], ["bug", "log in"])


@pytest.mark.parametrize("other", ["cafe\u0301", "Café.", "\uff43\uff41\uff46é"])
def test_a_label_is_one_with_a_full_stop_and_in_any_form_of_its_letters(other, write):
    labels = [other, *["café", "x²", "x2", ".", "..."] * 4]
    path = write([{"text": f"case {n}", "label": label} for n, label in enumerate(labels)])
    assert guess(Source(path, "FILE")).labels == [".", "...", "café", "x2", "x²"]
    assert learned(path)[0] == ("case 0", "café")


def test_one_remark_in_a_column_of_numbers_does_not_put_it_in_the_prompt(write):
    rows = [{"amount": n or "about 5", "text": f"case {n}", "label": "ab"[n % 2]} for n in range(20)]
    assert learned(write(rows))[0] == ("case 0", "a")


@pytest.mark.parametrize(
    ("column", "question", "answer", "match"),
    [
        ("answer", "Where is", lambda n: f"{n * 997:05d}", "exact"),
        ("answer", "Where is", lambda n: f"{2000 + n}", "exact"),
        ("answer", "Who is", lambda n: f"{10 ** (5 + n % 4) + n}", "exact"),
        ("answer", "Ring", lambda n: f"555-01{n:02d}", "exact"),
        ("zip", "Where is", lambda n: f"{500 + n * 997}", "exact"),
        ("customerId", "Who is", lambda n: f"{n * 7}", "exact"),
        ("answer", "The id of", lambda n: f"{n * 7}", "exact"),
        ("answer", "Seven times", lambda n: f"{n * 7}", "last_number"),
    ],
)
def test_only_amounts_are_scored_as_numbers(column, question, answer, match, write):
    path = write([{"question": f"{question} {n}?", column: answer(n)} for n in range(40)])
    assert guess(Source(path, "FILE")).match == match


LABELLED = "".join(f"I have a {word} problem with it,{label}\n" for word in "abcdef" for label in ("bug", "question"))


@pytest.mark.parametrize(
    ("content", "has_header"),
    [
        (LABELLED, False),
        ("Help,question\n" + LABELLED, False),
        ("ham\tSee you\nspam\tWin now\nham\tFine\nspam\tFree\n", False),
        ("Boston,02134\nNome,99762\n", False),
        ("What is the capital of Peru?,Lima\nWho wrote Emma?,Jane Austen\nWho found X-rays?,Röntgen\n", False),
        ("text,label\n" + LABELLED, True),
        ("Your problem,Kind\n" + LABELLED, True),
        ("0,1\n" + LABELLED, True),
        ("town,postcode\nBoston,02134\nNome,99762\n", True),
        ("land,hauptstadt\nPeru,Lima\nChile,Santiago\n", True),
    ],
)
def test_a_first_row_is_told_from_a_header(content, has_header, write):
    names = missing_header(Source(write(content, "rows.csv"), "FILE"), None)
    assert names == ([] if has_header else ["column_1", "column_2"])


def test_a_first_line_that_may_be_either_is_refused(write):
    source = Source(write("cat,chat\ndog,chien\nbird,oiseau\n", "rows.csv"), "FILE")
    with pytest.raises(InputError, match="--header or --no-header"):
        missing_header(source, None)
    assert (missing_header(source, True), missing_header(source, False)) == ([], ["column_1", "column_2"])
