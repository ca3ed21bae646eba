import os
import threading
import tracemalloc
from itertools import islice

from outlast.errors import StorageError
from outlast.launchers.process import output
from outlast.storage.store import open_store
from outlast.storage.streams import StreamWriter, merge_streams, read_stream


def printed(store, data, then=lambda: None):
    reading, writing = os.pipe()
    log = output.Output(reading, StreamWriter(store, "log", durable=False), lambda text: text, 0.01)
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(data)
    then()
    assert log.is_stored(30)
    return list(read_stream(store, "log"))


def test_every_line_of_a_burst_is_stored(tmp_path):
    lines = [f"é{number}" for number in range(150_000)]
    rows = printed(open_store(tmp_path), "\n".join(lines).encode() + b"\r\n\n50%\r100%")
    assert [row["text"] for row in rows] == [*lines, "50%", "100%"]


def test_dropped_lines_leave_a_mark_with_their_count(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MAX_UNWRITTEN_BYTES", 200_000)
    store, is_back = open_store(tmp_path), threading.Event()

    def write(*arguments, real=store.write):
        if not is_back.is_set():
            raise StorageError("down")
        real(*arguments)

    monkeypatch.setattr(store, "write", write)
    rows = printed(store, "".join(f"{number}\n" for number in range(200_000)).encode(), then=is_back.set)
    expected = 0
    for row in rows:
        assert row["text"].startswith(f"[{row['dropped']:,} lines dropped" if "dropped" in row else str(expected))
        expected += row.get("dropped", 1)
    assert expected == 200_000 > len(rows) and rows[-1]["text"] == "199999"


def test_logs_are_merged_in_order_of_time_a_page_at_a_time_without_being_held(tmp_path):
    store, folders = open_store(tmp_path), [f"logs/{number}" for number in range(40)]
    for number, folder in enumerate(folders):
        times = range(number // 2 * 400 + number % 2, (number // 2 + 1) * 400, 2)
        StreamWriter(store, folder, durable=False).write({"time": time, "text": "x" * 2000} for time in times)
    cursor, times = {}, []
    tracemalloc.start()
    while page := [row["time"] for _, row in islice(merge_streams(store, folders, cursor), 2999)]:
        times += page
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert times == list(range(8000))
    assert peak < 3e6  # of 16 MB
