"""Frames as people have them become the rows of the files that they came from."""

import datetime
import decimal
import io
import json
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from outlast import InputError
from outlast.job.stored.files import StoredFile
from outlast.job.stored.frames import store_rows

ROWS = [
    {"id": 7, "text": "Grüße\u2028", "stars": 4, "score": 1.5, "ok": True},
    {"id": 8, "text": None, "stars": None, "score": None, "ok": False},
    {"id": 9, "text": "c", "stars": 5, "score": 2, "ok": True},
]
CSV = "id,text,stars,score,ok\n7,Grüße\u2028,4,1.5,true\n8,,,,false\n9,c,5,2.0,true\n"
CALL = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"city": "Oslo"}}]}
CHATS = [
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
    {"messages": [{"role": "user", "content": "Where?"}, CALL]},
]


def stored(rows):
    file = StoredFile.named_by(store_rows(rows, "data.train")).cache_path
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def from_csv(**options):
    return pd.read_csv(io.StringIO(CSV), **options)


def through_parquet(rows):
    buffer = io.BytesIO()
    pd.DataFrame(rows).to_parquet(buffer)
    return pd.read_parquet(buffer)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(from_csv, id="pandas"),
        pytest.param(lambda: from_csv(dtype_backend="numpy_nullable"), id="nullable"),
        pytest.param(lambda: from_csv(dtype_backend="pyarrow"), id="arrow types"),
        pytest.param(lambda: from_csv().astype({"text": "category", "stars": "category"}), id="categorical"),
        pytest.param(lambda: from_csv(index_col="id"), id="named index"),
        pytest.param(lambda: from_csv().set_index("id", drop=False), id="index that is also a column"),
        pytest.param(lambda: from_csv().set_axis([40, 2, 40]), id="shuffled index"),
        pytest.param(lambda: pl.read_csv(CSV.encode()), id="polars"),
        pytest.param(lambda: pl.read_csv(CSV.encode()).lazy(), id="lazy"),
        pytest.param(lambda: pa.Table.from_pylist(ROWS), id="arrow"),
        pytest.param(lambda: datasets.Dataset.from_list(ROWS), id="dataset"),
        pytest.param(lambda: datasets.Dataset.from_list(ROWS).with_format("pandas"), id="formatted dataset"),
        pytest.param(lambda: [ROWS[0], ROWS[1] | {"text": np.nan, "stars": pd.NA}, ROWS[2]], id="dicts"),
    ],
)
def test_equal_rows_are_one_file_whichever_library_holds_them(make):
    assert store_rows(make(), "data.train") == store_rows(ROWS, "data.train")
    assert repr(stored(ROWS)) == repr(ROWS)


def test_integers_stay_integers_after_the_rows_with_gaps_are_dropped():
    assert repr([row["stars"] for row in stored(from_csv().dropna())]) == "[4, 5]"


CONTAINERS = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "dicts": lambda frame: frame.to_dict("records"),
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "dataset": datasets.Dataset.from_pandas,
}


@pytest.mark.parametrize("contain", CONTAINERS.values(), ids=CONTAINERS)
def test_a_cell_is_stored_alike_in_every_split_and_every_container(contain):
    frame = pd.DataFrame(
        {
            "stars": [3, np.nan, 4.5],
            "score": np.array([0.1, 0.7, 250000.1], "float32"),
            "exact": [1000000.25, 0.1 + 0.2, 1e300],
            "nested": [[2.0], [float(np.float32(0.3))], [0.5]],
            "at": pd.to_datetime(["2024-03-01 00:00", None, "2024-03-01 09:30"]),
            "took": pd.to_timedelta(["1 day", "90 s", None]),
        }
    )
    expected = {
        "stars": [3, None, 4.5],
        "score": [0.1, 0.7, 250000.1],
        "exact": [1000000.25, 0.1 + 0.2, 1e300],
        "nested": [[2], [0.3], [0.5]],
        "at": ["2024-03-01", None, "2024-03-01 09:30:00"],
        "took": ["1 day, 0:00:00", "0:01:30", None],
    }
    rows = stored(contain(frame))
    assert repr({column: [row[column] for row in rows] for column in frame}) == repr(expected)
    assert repr(stored(contain(frame.iloc[:2]))) == repr(rows[:2])


def test_another_cell_or_another_order_is_another_file():
    frame = from_csv()
    variants = [frame, frame.iloc[::-1], frame.assign(id=[7, 8, 10])]
    assert len({store_rows(variant, "data.train") for variant in variants}) == 3


@pytest.mark.parametrize("make", [pd.DataFrame, through_parquet, pl.DataFrame, datasets.Dataset.from_list])
def test_nested_messages_lose_the_nulls_that_arrow_adds(make):
    assert stored(make(CHATS)) == CHATS


def test_a_null_that_the_user_wrote_in_a_nested_object_stays():
    rows = [{"answer": {"city": None}}]
    assert stored(rows) == stored(pd.DataFrame(rows)) == rows


def test_class_labels_are_stored_by_name():
    label = datasets.ClassLabel(names=["bug", "billing"])
    features = datasets.Features({"label": label, "tags": datasets.List(label)})
    dataset = datasets.Dataset.from_dict({"label": [1, -1], "tags": [[0, 1], []]}, features)
    assert stored(dataset) == [{"label": "billing", "tags": ["bug", "billing"]}, {"label": None, "tags": []}]


def test_a_datasets_selection_and_transform_are_kept():
    dataset = datasets.Dataset.from_list(ROWS).select([2, 0])
    doubled = dataset.with_transform(lambda batch: {"twice": [2 * number for number in batch["id"]]})
    assert stored(doubled) == [{"twice": 18}, {"twice": 14}]


def test_times_and_other_scalars_become_what_a_file_would_hold():
    frame = pd.DataFrame(
        {
            "day": pd.to_datetime(["2024-03-01", None]),
            "time": pd.to_datetime(["2024-03-01 00:00:00", "2024-03-01 09:30:00"]),
            "mixed": [decimal.Decimal("1.50"), np.int64(3)],
            "array": [np.array([1.5, np.nan]), np.array(["2024-03-01T09:30"], "datetime64[ns]")],
            0: [datetime.date(2024, 3, 1), pd.NaT],
        }
    )
    assert stored(frame) == [
        {"day": "2024-03-01", "time": "2024-03-01", "mixed": "1.50", "array": [1.5, None], "0": "2024-03-01"},
        {"day": None, "time": "2024-03-01 09:30:00", "mixed": 3, "array": ["2024-03-01 09:30:00"], "0": None},
    ]


@pytest.mark.parametrize("library", [pd, pl])
def test_a_series_is_one_column_or_else_rows(library):
    assert stored(library.Series(["a", "b"])) == [{"text": "a"}, {"text": "b"}]
    assert stored(library.DataFrame({"prompt": ["a"]})["prompt"]) == [{"prompt": "a"}]
    assert stored(library.Series([{"prompt": "a"}])) == [{"prompt": "a"}]


def test_no_row_is_lost_between_batches():
    assert [row["n"] for row in stored(pd.DataFrame({"n": range(20_001)}))] == list(range(20_001))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: from_csv().iloc[:0], "data.train has no rows"),
        (pl.DataFrame, "data.train has no rows"),
        (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns have the name 'a'"),
        (lambda: pd.DataFrame([[1, 2]], columns=[1, "1"]), "two columns have the name '1'"),
        (lambda: from_csv().groupby("ok").agg({"id": ["min", "max"]}), "the columns have 2 levels"),
        (lambda: pd.DataFrame({"a": ["x", b"y"]}, index=[9, 5]), "position 1: the column 'a' holds .* bytes"),
        (lambda: [{"a": 1}, "b"], "position 1: a row must be a dict"),
        (lambda: datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)), r"as in dataset\['test'\]"),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), r"streaming.*dataset\.take"),
    ],
)
def test_what_cannot_be_stored_is_refused_with_the_way_out(make, words, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=words):
        store_rows(make(), "data.train")
    assert list((tmp_path / "inputs").iterdir()) == []


def test_reading_a_job_with_rows_imports_no_library_of_frames():
    program = """
import sys, outlast.api.launch
outlast.api.launch.read_job({"model": {"pretrained": "a/b"}, "data": {"train": [{"text": "a"}]}})
print(sorted({"pandas", "polars", "datasets", "pyarrow", "torch", "IPython"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
