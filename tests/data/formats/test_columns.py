"""People's own tables and folders: `data.format`, columns that are missing or unused, and hints."""

import pytest
from support.jobs import data_of, spec_of

from outlast.data.prompting.prompts import load_prompts
from outlast.errors import InputError
from outlast.models.chat.tokenizer import load_tokenizer

TICKET = {"prompt": "Ticket: {subject}\n{body}", "completion": "{label}"}


@pytest.fixture
def texts(load, shown):
    return lambda path, **data: shown(load(path, **{"chat_template": "none"} | data).train)


def test_a_format_builds_fields_and_a_cell_stays_text(write, texts):
    cells = 'subject,body,label\n{body},"[{""role"": ""user""}] {0.__class__}",007\n'
    assert texts(write(cells, "a.csv"), format=TICKET) == ['Ticket: {body}\n[{"role": "user"}] {0.__class__}«007¶»']


@pytest.mark.parametrize(
    ("pattern", "built"),
    [
        ('{"kind": "{label}", "n": {count}}', '{"kind": "spam", "n": 2}'),
        ("{Label} {{other}} {} {1:>3}", "spam {other} {} {1:>3}"),
        ("{answers.text.0} of {answers}", 'é of {"text": ["é"]}'),
        ("a{nothing}b", "ab"),
    ],
)
def test_only_columns_are_filled_in(pattern, built, write, texts):
    row = {"text": "q", "label": "spam", "count": 2, "answers": {"text": ["é"]}, "nothing": None}
    assert texts(write([row]), format={"prompt": "{text}", "completion": pattern}) == [f"q«{built}¶»"]


def test_each_source_may_have_its_own_format(write, texts):
    tickets, plain = write([{"subject": "s", "body": "b", "label": "l"}]), write([{"prompt": "p", "completion": "c"}])
    assert texts([{"path": tickets, "format": TICKET}, plain]) == texts([tickets, plain], format=TICKET)
    assert texts([tickets, plain], format=TICKET) == ["Ticket: s\nb«l¶»", "p«c¶»"]


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(
    "setting", [{"columns": {"input": "contxt"}}, {"format": {"instruction": "{instruction} {contxt}"}}]
)
def test_a_column_that_no_file_has_is_an_error(setting, copies, write, load):
    paths = [write([{"instruction": "i", "context": "c", "output": f"o{n}"}]) for n in range(copies)]
    with pytest.raises(InputError, match=r"names 'contxt'.*'context'"):
        load(paths, **setting)


def test_an_empty_cell_is_named_by_its_column(write, load):
    with pytest.raises(InputError, match=r"a\.csv:2: kind is missing"):
        load(write("text,kind\na,\n", "a.csv"), columns={"prompt": "text", "completion": "kind"})


def test_a_label_beside_text_is_not_passed_over_in_silence(write, load):
    path = write([{"id": 1, "text": "a fine film", "label": "good", "url": "x"}])
    with pytest.raises(InputError, match=r"'label' is an answer beside text.*\{prompt: text, completion: label\}"):
        load(path)
    (warning,) = load(write([{"text": "a fine film", "genre": "noir", "url": "x"}])).warnings
    assert "without 'genre'" in warning and "{prompt: text, completion: genre}" in warning
    assert not load(path, columns={"text": "text"}).warnings
    data = load(path, columns={"prompt": "text", "completion": "label"})
    assert data.sources[0].prepared.unused_columns == ["id", "url"]


def test_a_folder_is_read_for_its_rows_or_else_its_prose(write, load, texts, tmp_path):
    for name in ("b.md", "sub/a.rst", "c.txt", "logo.png", "build.py", ".git/HEAD.md"):
        write(name, f"notes/{name}")
    folder = str(tmp_path / "notes")
    assert texts(folder) == ["b«.md¶c.txt¶sub/a.rst¶»"]
    assert "passed over 2 files: build.py, logo.png." in load(folder).warnings[0]
    write([{"text": "row"}], "notes/rows.jsonl")
    assert texts(folder) == ["c«.txt¶row¶»"]
    assert "passed over 4 files: b.md, build.py" in load(folder).warnings[0]


@pytest.mark.parametrize(
    ("row", "hint"),
    [
        ({"version": "1.1", "data": [{"q": "a", "a": "b"}]}, "'data' holds more values"),
        ({"id": "7", "dialog": [{"role": "user", "content": "a"}]}, "{messages: dialog}"),
        ({"answer": "a", "question": "q"}, "{prompt: question, completion: answer}"),
    ],
)
def test_a_hint_does_not_lead_to_the_wrong_field(row, hint, write, load):
    with pytest.raises(InputError, match=hint) as caught:
        load(write([row]))
    assert "text:" not in str(caught.value)


def test_the_system_prompt_reaches_training_evals_and_the_template(write, make_job, texts):
    path = write([{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d", "system": "Own."}])
    system = 'Say "{{ 1 }}" \\ 🙂\n{% raw %}'
    expected = [
        f"### System:\n{it}\n\n### User:\n{ask}\n\n### Assistant:\n" for it, ask in ((system, "a"), ("Own.", "c"))
    ]
    assert texts(path, system=system, chat_template=None) == [f"{expected[0]}«b¶»", f"{expected[1]}«d¶»"]
    job = make_job(path, system=system)
    tokenizer = load_tokenizer(spec_of(job))
    assert [tokenizer.decode(it.tokens) for it in load_prompts([path], data_of(job), tokenizer, "evals")] == expected
    asked = [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True) == expected[0]
