import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from support.jobs import data_of
from transformers import PreTrainedTokenizerFast

from outlast.data.formats.source import Source, read_rows
from outlast.data.readers import text_pieces
from outlast.data.sampling.training_data import load_data
from outlast.errors import InputError

ROWS = [
    {"prompt": 'Say "hé", twice;\nplease', "completion": " hé, hé"},
    {"prompt": "3 / 2", "completion": "1.50"},
    {"prompt": "NA", "completion": "007"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
EXPECTED = [f"{row['prompt']}«{row['completion']}¶»" for row in ROWS]


def table(delimiter=",", rows=ROWS):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def zipped(content):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("rows", content)
    return packed.getvalue()


PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    ".zip": zipped,
}
FORMS = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "no final newline.JSONL": LINES.rstrip(),
    "windows.jsonl": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "array.jsonl": json.dumps(ROWS),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "number then text.jsonl": LINES.replace('"1.50"', "1.50"),
    "comma.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table(";") + ";\r\n;\r\n",
    "capitals.csv": table().replace("prompt,completion", "Prompt,Completion "),
    "tabs.tsv": table("\t"),
    "rows.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_rows_gives_the_same_tokens(name, write, load, shown):
    assert shown(load(write(FORMS[name], name), chat_template="none").train) == EXPECTED


@pytest.mark.parametrize("ending", PACKERS)
def test_each_container_may_be_compressed_and_a_cut_file_is_refused(ending, write, load, shown):
    for name, content in {"a.jsonl": LINES.encode(), "a.csv": table().encode(), "a.parquet": parquet(ROWS)}.items():
        packed = PACKERS[ending](content)
        assert shown(load(write(packed, name + ending), chat_template="none").train) == EXPECTED
        with pytest.raises(InputError, match="damaged"):
            load(write(packed[:-12], f"cut-{name}{ending}"), on_bad_row="skip")


def test_a_column_that_is_null_and_then_text_is_as_the_clean_file(write, load, shown):
    rows = [{"instruction": "a", "input": value, "output": "b"} for value in (None, "x", float("nan"), 5)]
    expected = ["a«b¶»", "a\n\nx«b¶»", "a«b¶»", "a\n\n5«b¶»"]
    assert shown(load(write(rows), chat_template="none").train) == expected
    assert shown(load(write(parquet(rows[:2]), "a.parquet"), chat_template="none").train) == expected[:2]


def test_parquet_adds_no_nulls_to_tools_or_arguments(write, load, shown):
    def row(name, argument):
        call = {"type": "function", "function": {"name": name, "arguments": {argument: "x"}}}
        tool = {"type": "function", "function": {"name": name, "parameters": {"properties": {argument: {"type": "s"}}}}}
        turns = [{"role": "user", "content": "go"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
        return {"messages": turns, "tools": [tool]}

    rows = [row("weather", "city"), row("stock", "symbol")]
    texts = shown(load(write(parquet(rows), "a.parquet")).train)
    assert texts == shown(load(write(rows)).train)
    assert not any(word in text for text in texts for word in ("null", "None"))


def test_parquet_keeps_the_null_of_an_argument_that_its_tool_requires(write):
    def row(name, arguments, required):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        tool = {"type": "function", "function": {"name": name, "parameters": {"required": required}}}
        return {"messages": [{"role": "assistant", "tool_calls": [call]}], "tools": [tool]}

    rows = [row("assign", {"to": None}, ["to"]), row("assign", {"to": "Ann"}, ["to"]), row("close", {"why": "x"}, [])]
    assert [row for _, row in read_rows(write(parquet(rows), "a.parquet"))] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "\n{'prompt': 1}\n", r"a\.jsonl:5: not valid JSON.*on_bad_row=skip"),
        ("a.jsonl", LINES + '"text"\n', r":4: a row must be a JSON object"),
        ("a.jsonl", '{"text": "a", "text": "b"}', r":1: the key 'text' is given twice"),
        ("a.jsonl", '{"text": "\\ud83d"}', r":1: .*surrogate"),
        ("a.jsonl", LINES.encode("latin-1"), r":1: the text is not UTF-8"),
        ("a.jsonl", LINES.encode("utf-16"), r":1: the text is not UTF-8"),
        ("a.json", json.dumps(ROWS, indent=1).encode("utf-16"), r":1: the text is not UTF-8"),
        ("a.json", json.dumps([*ROWS, {"prompt": "x"}], indent=1), r"a\.json:14: "),
        ("a.json", json.dumps([*ROWS, 5]), r"a\.json:1 \(row 4\): a row must be"),
        ("a.json", json.dumps(ROWS, indent=1).replace('"3 / 2",', '"3 / 2"'), r":8: not valid JSON"),
        ("a.json", json.dumps(ROWS, indent=1)[:-1], r"no closing \]"),
        ("a.json", json.dumps({"data": ROWS}), r"save that list alone"),
        ("a.jsonl", '{"text": ' + "[" * 100 + "]" * 100 + "}", r"nested over the limit of 64"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, r"nested over the limit of 64"),
        ("a.json", "[" * 100_000, r"nested over the limit of 64"),
        ("a.csv", table() + "a,b,c\r\n", r"a\.csv:6: the row has 3 cells"),
        ("a.csv", table() + '"open,b\r\nc,d\r\n', r"a\.csv:6: not valid CSV"),
        ("a.csv", "prompt,,completion\na,b,c\n", r":2: a cell lies in a column with no name"),
        ("a.jsonl", '[{"role": "user", "content": "a"}]', r"each conversation must be written as"),
        ("a.csv", "text,text\na,b\n", r":1: in the header"),
        ("a.txt", "one\ntwo é".encode("latin-1"), r"a\.txt:2: the text is not UTF-8"),
        ("a.txt", " \n", r"no row to use"),
        ("a.parquet", LINES, r"not readable as Parquet"),
        ("a.xlsx", b"PK", r"not readable as a workbook"),
        ("a.xls", b"PK", r"Save the sheet as \.xlsx"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_is_named_with_its_line(name, content, message, write, load):
    with pytest.raises(InputError, match=message):
        load(write(content, name))


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")], ids=str
)
def test_a_row_past_the_size_limit_is_refused_without_being_read_whole(name, start, write, load):
    endless = gzip.compress(start.encode()) + gzip.compress(b"a" * (1 << 20)) * 4000
    with pytest.raises(InputError, match="over the limit of 16 Mi"):
        load(write(endless, f"{name}.gz"))


LONG = 'x" ],}\\\n' * 40
SHORT = [{"prompt": prompt, "completion": "a"} for prompt in "12"]
AROUND = [SHORT[0], {"prompt": LONG * 20, "completion": LONG}, SHORT[1]]


@pytest.mark.parametrize(
    ("name", "content", "places"),
    [
        ("a.jsonl", AROUND, [":2", ":3"]),
        ("a.json", json.dumps(AROUND, indent=1), [":6", ":10"]),
        ("b.json", json.dumps([SHORT[0], {"prompt": [[{}]] * 200_000}, SHORT[1]]), [":1 (row 2)", ":1 (row 3)"]),
        ("c.json", json.dumps([SHORT[0], {"prompt": LONG * 9000}, SHORT[1]]), [":1 (row 2)", ":1 (row 3)"]),
        ("a.csv", table(rows=AROUND), [":3", ":844"]),
        ("b.csv", table(rows=[SHORT[0], {"prompt": "x" * 5000, "completion": LONG}, SHORT[1]]), [":3", ":44"]),
        ("c.csv", 'prompt,completion\n1,a\n5" ' + "x" * 5000 + ",b\n2,a\n", [":3", ":4"]),
        ("a.parquet", parquet(AROUND), [":2", ":3"]),
    ],
    ids=lambda value: str(value)[:9],
)
def test_a_row_past_the_size_limit_is_a_bad_row_like_any_other(name, content, places, write, load, monkeypatch):
    for module in ("rows", "json_rows", "csv_rows", "parquet_rows"):
        monkeypatch.setattr(f"outlast.data.readers.{module}.MAX_ROW_CHARS", 1000)
    path = write(content, name)
    with pytest.raises(InputError, match=rf"{re.escape(name + places[0])}: the row is over the limit.*on_bad_row=skip"):
        load(path)
    (source,) = load(path, on_bad_row="skip").sources
    assert (len(source.all_examples), source.prepared.bad_rows) == (2, 1)
    assert source.prepared.source.place(*source.prepared.records[1][["file", "line", "number"]]) == path + places[1]


@pytest.mark.parametrize(("name", "start"), [("a.json", '[{"text": "'), ("a.csv", 'text\n"')], ids=str)
def test_a_long_row_that_never_ends_cannot_be_skipped(name, start, write, load, monkeypatch):
    for module in ("rows", "json_rows", "csv_rows"):
        monkeypatch.setattr(f"outlast.data.readers.{module}.MAX_ROW_CHARS", 1000)
    with pytest.raises(InputError, match=r"has no end|quote is left open"):
        load(write(start + "x" * 600_000, name), on_bad_row="skip")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "x" * (1 << 20), "completion": "a"},
        {"prompt": "p", "chosen": "a", "rejected": "x" * (1 << 20)},
        {"messages": [{"role": role, "content": "x" * 20_000} for role in ["user", "assistant"] * 30]},
    ],
    ids=["prompt", "pair", "chat"],
)
def test_a_conversation_has_a_limit_of_its_own(row, write, load):
    with pytest.raises(InputError, match=r"jsonl:1: it has 1,\d+,\d+ characters, over the limit of 1,048,576"):
        load(write([row]))


def test_the_conversations_limit_yields_to_seq_len(write, load, monkeypatch):
    monkeypatch.setattr("outlast.data.sampling.training_data.MAX_EXAMPLE_CHARS", 100)
    path = write([{"prompt": "p", "completion": "x" * 200}])
    with pytest.raises(InputError, match="over the limit of 100"):
        load(path, seq_len=10, chat_template="none")
    assert len(load(path, seq_len=300, chat_template="none").train) == 1


MEASURE = """
import sys
from outlast.job.loader import read_job
from outlast.data.sampling.training_data import load_data
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.job.resolved import ModelJob
from outlast.training.objectives import data_spec
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
job = read_job({"model": {"architecture": {"model_type": "qwen3"}},
                "data": {"train": sys.argv[1], "seq_len": 64, "on_bad_row": "skip"}})
tokenizer = load_tokenizer(ModelJob.of(job).model_spec)
tokenizer.add_tokens(["not the fast path for bytes"])
before = peak()
prepared = load_data(data_spec(ModelJob.of(job)), tokenizer).sources[0].prepared
print(peak() - before, len(prepared.records), prepared.bad_rows)
"""
ROLES = ("user", "assistant")


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "content", "rows", "bad"),
    [
        ("a.jsonl", lambda: [{"text": "word " * 3_200_000}], 1, 0),
        ("a.txt", lambda: "x" * 16_000_000, 1, 0),
        ("a.parquet", lambda: parquet([{"text": "a"}, {"text": "x" * 100_000_000}]), 1, 1),
        ("b.jsonl", lambda: [{"prompt": "word " * 3_200_000, "completion": "a"}, *SHORT], 2, 1),
        (
            "c.jsonl",
            # The first reply must fit, or the row is left out.
            lambda: [
                {"messages": [{"role": r, "content": "x" * (90 if n else 1)} for n in range(5000) for r in ROLES]}
            ],
            1,
            0,
        ),
        ("a.csv", lambda: "prompt,completion\n" + '"x\n",' * 20_000_000 + "\n1,a\n", 1, 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_row_takes_gigabytes(name, content, rows, bad, write):
    found = subprocess.check_output([sys.executable, "-c", MEASURE, write(content(), name)]).split()
    megabytes, *counts = map(int, found)
    assert counts == [rows, bad] and megabytes < 900


def test_an_array_longer_than_the_buffer_keeps_its_rows_and_lines(write):
    rows = [{"text": "é" * size, "n": size} for size in [*range(1500), 700_000, 1]]
    found = list(read_rows(write(json.dumps(rows, indent=1), "a.json")))
    assert [row for _, row in found] == rows
    assert [int(place.rpartition(":")[2]) for place, _ in found] == [2 + 4 * index for index in range(len(rows))]


@pytest.mark.parametrize("kind", ["byte level", "metaspace", "prepend"])
def test_a_document_read_in_pieces_gives_the_tokens_of_the_whole(kind, write, make_job, monkeypatch):
    parts = ["the", " the", " cat", "s", ".\n", "\n", "  ", " é", "数据", " 12", "'s"]
    text = "".join(random.Random(0).choices(parts, k=4000)) + "数据。\n" * 200
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = (
        tokenizers.pre_tokenizers.ByteLevel() if kind == "byte level" else tokenizers.pre_tokenizers.Metaspace()
    )
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=80, special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator([text.replace("\n", " \n ") if kind != "byte level" else text], trainer)
    if kind == "prepend":  # as Llama 2's: no splitting, and a space put in front of any text
        normalizers, backend.pre_tokenizer = tokenizers.normalizers, None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    monkeypatch.setattr(text_pieces, "PIECE_CHARS", 50)
    data = load_data(data_of(make_job(write(text.replace("\n", "\r\n"), "a.txt"), seq_len=100_000)), tokenizer)
    assert data.train[0][0].tokens.tolist() == [*tokenizer.encode(text), tokenizer.eos_token_id]
    source = Source(write([{"text": text}]), "data.train")
    assert max(len(entry.parsed.text) for entry in source.entries()) < 500
    in_a_row = load_data(data_of(make_job(source.path, seq_len=100_000)), tokenizer)
    assert in_a_row.train[0][0].tokens.tolist() == data.train[0][0].tokens.tolist()
    assert len(in_a_row.sources[0].prepared.records) == 1


def test_a_folder_and_a_glob_are_read_in_order_of_name(write, load, shown, tmp_path):
    for name in ("b.txt", "a.txt", "sub/c.txt", "README.md", ".hidden.txt", "_SUCCESS"):
        write(name, f"old [1]/{name}")
    assert shown(load(str(tmp_path / "old [1]")).train) == ["R«EADME.md¶a.txt¶b.txt¶sub/c.txt¶»"]
    assert shown(load(str(tmp_path / "old [1]/*.txt")).train) == ["a«.txt¶b.txt¶»"]
    for missing in ("old [1]/*.csv", "absent.jsonl"):
        with pytest.raises(InputError, match=r"no data file|no such file") as caught:
            load(str(tmp_path / missing))
        assert caught.value.key == "data.train.0"


def test_token_shards_become_windows(write, load, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(8, dtype=np.uint16))
    content = io.BytesIO()
    np.save(content, np.arange(100, 106, dtype=np.uint32))
    write(gzip.compress(content.getvalue()), "b.npy.gz")
    data = load(str(tmp_path), seq_len=4)
    windows = [(row.tokens.tolist(), int(row.loss_mask.sum())) for (row,) in data.train]
    assert windows == [([0, 1, 2, 3], 3), ([4, 5, 6, 7], 3), ([100, 101, 102, 103], 3), ([102, 103, 104, 105], 2)]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([1, 300], np.uint16), "token 300, but the vocabulary has 257"),
        (np.zeros((2, 2), np.uint16), r"shape \(2, 2\)"),
        (np.zeros(4, np.float32), "float32"),
        (np.array([1, -100]), "negative"),
        (np.array([{}, {}]), "not a whole .npy file of numbers"),
    ],
)
def test_a_shard_that_is_not_token_ids_is_refused(array, message, load, tmp_path):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=message):
        load(str(tmp_path / "a.npy"))
