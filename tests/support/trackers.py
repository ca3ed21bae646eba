"""The far side of each tracker."""

import hashlib
import hmac
import json
import struct
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SECRET = "a-key-for-signing"


class Receiver(ThreadingHTTPServer):
    """Its `answer` is a status, "hang" or "drop". It keeps the events that it accepts, if their signature is right."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.answer, self.events, self.refused, self.closing = 204, [], 0, threading.Event()
        self.answers = {}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def process_request(self, request, address):
        self.answers[address] = self.answer
        super().process_request(request, address)

    def drain(self):
        """Connections are accepted in order, so after this no earlier one can get a later `answer`."""
        with closing(HTTPConnection("127.0.0.1", self.server_port)) as connection:
            connection.request("GET", "/")
            connection.getresponse()

    def of(self, *kinds):
        return [event for event in self.events if event["event"] in kinds]

    @property
    def story(self):
        return [(event["event"], event["step"]) for event in self.events if event["event"] != "heartbeat"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), self.server.answers[self.client_address]
        expected = "sha256=" + hmac.new(SECRET.encode(), body, hashlib.sha256).hexdigest()
        if answer == 204 and self.headers["X-Outlast-Signature"] == expected:
            self.server.events.append(json.loads(body) | {"path": self.path})
        else:
            self.server.refused += 1
        if answer == "hang":
            self.server.closing.wait()
        elif answer != "drop":
            self.send_response(answer)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def follower_pid(run, name):
    path = Path(run) / "trackers" / f"{name}-follower.json"
    return path.exists() and json.loads(path.read_text())["pid"]


def has_caught_up(run, name):
    return (Path(run) / "trackers" / f"{name}-caught-up.json").exists()


def tensorboard_scalars(folder):
    """Each tag's steps and values in every file, read by TensorBoard's loader with nothing purged."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    scalars = {}
    for path in sorted(Path(folder).rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
    return scalars


def wandb_records(path):
    """The records of an offline run: a LevelDB log, in blocks of 32 KiB, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = Path(path).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) < 7:
            at += room
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
