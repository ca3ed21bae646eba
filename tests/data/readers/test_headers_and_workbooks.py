"""Tables under a title or with no header, as CSV and as workbooks; and text in other encodings."""

import csv
import datetime
import gzip
import io
import json
import random

import openpyxl
import pytest

from outlast.data.readers.file_formats import first_rows, read_file
from outlast.data.readers.rows import BadRow, ReadOptions
from outlast.data.readers.sources import find_files
from outlast.errors import InputError

BODY = [[f"printer {n} is on fire, again", ["bug", "billing"][n % 2]] for n in range(12)]


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def saved(workbook):
    content = io.BytesIO()
    workbook.save(content)
    return content.getvalue()


def workbook_of(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append([None if cell == "" else cell for cell in row])
    return workbook


SAVED_AS = {"a.csv": as_csv, "b.csv": lambda rows: as_csv(rows, ";"), "a.xlsx": lambda rows: saved(workbook_of(rows))}


@pytest.fixture
def read(write):
    def read(content, name, **options):
        [file], _ = find_files(write(content, name), None)
        return [(line, item) for line, item, _ in read_file(file, None, ReadOptions(**options))]

    return read


def under(names, body, first_line):
    rows = [{name: cell or None for name, cell in zip(names, row, strict=True) if name} for row in body]
    return list(enumerate(rows, first_line))


TITLES = [
    [["Tickets"]],
    [["Tickets, all of them", ""]],
    [["Tickets export", "March 2024"]],
    [["Tickets export", "Acme", "page 1"]],
    [["Tickets", ""], ["Exported:", "2024-03-01"], ["", ""]],
    [[], ["", "Tickets"], []],
    [["Support desk", "Acme"], []],
]


@pytest.mark.parametrize("name", SAVED_AS)
@pytest.mark.parametrize("names", [["text", "label"], ["Beschreibung", "Kategorie"]], ids=str)
@pytest.mark.parametrize("title", TITLES, ids=str)
def test_a_title_is_passed_over_and_rows_keep_their_lines(title, names, name, read):
    assert read(SAVED_AS[name]([*title, names, *BODY]), name) == under(names, BODY, len(title) + 2)


def test_a_header_under_a_title_may_be_known_by_the_jobs_columns(read):
    rows = [["Word list", "Acme"], ["en", "de"], ["cat", "Katze"]]
    assert read(as_csv(rows), "a.csv", named_columns=["en", "de"]) == [(3, {"en": "cat", "de": "Katze"})]


def test_a_title_may_stand_over_one_column(read):
    assert read("New tickets\ntext\nit broke\n", "a.csv") == [(3, {"text": "it broke"})]


@pytest.mark.parametrize("name", SAVED_AS)
@pytest.mark.parametrize(
    "rows",
    [
        [["", "Satz"], ["a", "ein Satz"], ["b", "noch einer"], ["c", "und so"]],
        [["Frage", "Antwort"], ["Say a word", "text"], ["Say two", "two words"], ["And", "so on"]],
        [["word", "synonym"], ["answer", "reply"], ["big", "large"], ["small", "little"], ["fast", "quick"]],
        [["English word", "German word"], ["answer", "Antwort"], ["cat", "Katze"], ["dog", "Hund"]],
        [["en", "de"], ["answer", ""], ["cat", "Katze"], ["dog", "Hund"]],
        [["Satz", "Klasse 2024"], ["Hilfe", "bug"], *BODY],
        [["Satz", "Klasse"], ["Hilfe", "other"], *BODY],
        [["text"], ["label"], ["a longer text"]],
    ],
    ids=lambda rows: str(rows[:2]),
)
def test_a_header_is_not_taken_for_a_title(rows, name, read):
    assert read(SAVED_AS[name](rows), name) == under(rows[0], rows[1:], 2)


def test_no_row_of_an_ordinary_table_is_lost(read):
    rng = random.Random(0)
    words = ["yes", "no", "Paris", "2024", "12", "it broke", "a, b", "why; not", "one|two", "", "Is it on?"]
    for _ in range(300):
        names = rng.sample(["Satz", "q", "Ticket text", "Sales 2024", "label", "text", "Klasse"], rng.randint(2, 4))
        body = [[f"row {n}", *rng.choices(words, k=len(names) - 1)] for n in range(rng.randint(1, 12))]
        assert read(as_csv([names, *body], rng.choice(",;\t|")), "a.csv") == under(names, body, 2)


@pytest.mark.parametrize("name", SAVED_AS)
def test_data_header_names_the_columns_of_a_table_that_has_none(name, read):
    names, save = ["text", "label"], SAVED_AS[name]
    body = [["no label here", ""], *BODY]
    assert read(save(body), name, header=names) == under(names, body, 1)
    assert read(save([["id", "text"], *BODY]), name, header=names) == under(["id", "text"], BODY, 2)
    texts = [["it broke"], ["and again"]]
    assert read(save(texts), name, header=names) == under(["text"], texts, 1)


def test_first_rows_begin_with_the_line_that_may_be_the_header(write):
    for title in ([], [["Tickets"], ["text", "label"]]):
        [file], _ = find_files(write(as_csv([*title, *BODY]), f"{len(title)}.csv"), None)
        assert first_rows(file, None, ReadOptions(), 2) == [*title[1:], *BODY][:2]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (42.0, "General", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (12345678901234, "General", "12345678901234"),
        (0.00001, "General", "0.00001"),
        (501, "00000", "00501"),
        (5011234, "00000\\-0000", "00501-1234"),
        (1.5, "0.00", "1.50"),
        (2.5, "0", "3"),
        (0.125, "0.0%", "12.5%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (3, "#,##0.00\\ [$€-407]", "3.00 €"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (datetime.datetime(2024, 3, 1, 9, 30), "yyyy-mm-dd h:mm", "2024-03-01 09:30:00"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
        ("007", "@", "007"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
    ],
)
def test_a_workbooks_cell_is_read_as_it_is_shown(value, number_format, text, read):
    workbook = workbook_of([["text"], [value]])
    workbook.active["A2"].number_format = number_format
    assert read(saved(workbook), "a.xlsx") == [(2, {"text": text})]


@pytest.mark.parametrize("cell", ["=A2&A2", "#N/A"])
def test_a_cell_that_has_no_value_is_not_read_as_empty(cell, read):
    [(_, item)] = read(saved(workbook_of([["prompt", "input"], ["a", cell]])), "a.xlsx")
    assert isinstance(item, BadRow) and f"input has no value, but {cell}" in str(item)


def test_a_workbook_has_one_visible_sheet_with_data(read):
    workbook = workbook_of([["text"], ["a"]])
    workbook.create_sheet("Empty", 0)
    assert read(gzip.compress(saved(workbook)), "a.xlsx.gz") == [(2, {"text": "a"})]
    workbook.create_sheet("More").append(["text"])
    with pytest.raises(InputError, match=r"several sheets have data \('Sheet', 'More'\)"):
        read(saved(workbook), "a.xlsx")
    workbook["More"].sheet_state = "hidden"
    assert read(saved(workbook), "a.xlsx") == [(2, {"text": "a"})]


def test_a_folders_workbooks_are_read_unless_they_stand_beside_other_rows(write, tmp_path):
    for name in ("a.xlsx", "~$a.xlsx", "README.md"):
        write("", f"set/{name}")
    assert [file.path.name for file in find_files(str(tmp_path / "set"), None)[0]] == ["a.xlsx"]
    write("", "set/a.csv")
    files, passed = find_files(str(tmp_path / "set"), None)
    assert [file.path.name for file in files] == ["a.csv"] and "a.xlsx" in passed


ROWS = [{"text": "plain"}, {"text": "café €"}]
TEXTS = {
    "a.csv": "text\nplain\ncafé €\n",
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "a.json": json.dumps(ROWS, ensure_ascii=False, indent=1),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "mark"), [("cp1252", ""), ("utf-16", ""), ("utf-16-le", "\ufeff"), ("utf-16-be", "")]
)
def test_text_is_read_in_the_encoding_that_is_named_and_in_no_other(name, encoding, mark, read):
    content = (mark + TEXTS[name]).encode(encoding)
    assert [row for _, row in read(content, name, encoding=encoding)] == ROWS
    with pytest.raises(InputError, match=r"the text is not UTF-8\. .*data\.encoding.*--encoding"):
        read(content, name, encoding="utf-8")


def test_a_file_that_is_not_in_the_named_encoding_is_refused(read):
    for encoding, content in {"utf-16": b"text\nabc\n", "ascii": b"text\n\xe9\n", "cp1252": b"text\n\x81\n"}.items():
        with pytest.raises(InputError, match=f"the text is not {encoding.upper()}"):
            read(content, "a.csv", encoding=encoding)


@pytest.mark.parametrize("name", TEXTS)
def test_a_row_in_another_encoding_is_never_skipped(name, write, load):
    with pytest.raises(InputError, match="the text is not UTF-8"):
        load(write(TEXTS[name].encode("cp1252"), name), on_bad_row="skip")
