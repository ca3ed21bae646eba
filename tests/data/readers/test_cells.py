"""Cells that could be read in two ways: quotes in a table with tabs, and a workbook's merged cells."""

import csv
import io

import openpyxl
import pytest

from outlast.data.formats.source import read_rows
from outlast.errors import InputError


def rows_of(path):
    return [list(row.values()) for _, row in read_rows(path)]


def unquoted(rows):
    return "".join("\t".join(row) + "\n" for row in [["sentence", "label"], *rows])


@pytest.mark.parametrize("before", [0, 20_000], ids=["at the start", "far down"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Hi" she said', '"Bye"'],
        ['"Never closed', "plain"],
        ['a 5" nail', '"Opens', "plain", 'closes"'],
    ],
)
def test_quotes_are_text_in_a_table_whose_writer_quotes_no_cell(texts, before, write):
    rows = [[text, "a"] for text in [*["some words"] * before, *texts]]
    assert rows_of(write(unquoted(rows), "a.tsv")) == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("text", ['"Hi" she said', "two\nlines", "a\ttab", "def f():\n\treturn 1", 'a 5" nail'])
def test_a_table_with_quoted_cells_is_read_as_it_was_written(text, quoting, write):
    rows = [[text, "a"], ["b", text], ["c", "d"]]
    content = io.StringIO()
    csv.writer(content, delimiter="\t", quoting=quoting).writerows([["sentence", "label"], *rows])
    assert rows_of(write(content.getvalue(), "a.tsv")) == rows


def test_rows_are_never_swallowed_by_quotes_that_happen_to_pair_up(write):
    rows = [[text, "a"] for text in ("plain", '"Opens', "plain", 'closes"')]
    with pytest.raises(InputError, match=r"a\.tsv:3: the quotes here and on line 5 may enclose one cell"):
        rows_of(write(unquoted(rows), "a.tsv"))
    mended = unquoted(rows).replace('"Opens', '"""Opens"').replace('closes"', '"closes"""')
    assert rows_of(write(mended, "b.tsv")) == rows


def test_a_cell_that_is_merged_down_belongs_to_each_of_its_rows(tmp_path):
    workbook = openpyxl.Workbook()
    for cells in (["text", "label"], ["a", "bug"], ["b"], [], ["c"], ["d"], ["e", "billing"], ["f"]):
        workbook.active.append(cells)
    for merged in ("B2:B5", "B7:B8"):
        workbook.active.merge_cells(merged)
    workbook.save(tmp_path / "a.xlsx")
    labels = ["bug", "bug", "bug", None, "billing", "billing"]
    assert rows_of(tmp_path / "a.xlsx") == [[text, label] for text, label in zip("abcdef", labels, strict=True)]
