import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from outlast.errors import InputError, OutlastError
from outlast.server.client import Client
from outlast.server.connection import Connection


class DiesOnceAfterTheHeaders(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.server.path = self.path
        body = json.dumps(self.server.answer).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        if self.server.requests > 1:
            self.wfile.write(body)

    def do_PUT(self):
        os.truncate(self.server.file, self.server.new_size)
        size = int(self.headers["Content-Length"])
        if len(self.rfile.read(size)) == size:
            self.server.requests, self.server.answer = 1, size
            self.do_GET()


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), DiesOnceAfterTheHeaders) as server:
        server.requests, server.status, server.answer = 0, 200, {"user": "ada"}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_an_answer_that_breaks_off_is_asked_for_again(server):
    assert Client(server.url, "key").account() == {"user": "ada"}
    assert server.requests == 2


def test_a_refusal_that_breaks_off_is_asked_for_again(server):
    server.status, server.answer = 403, {"detail": "The real reason."}
    with pytest.raises(InputError, match="The real reason"):
        Client(server.url, "key").account()


def test_an_answer_that_breaks_off_is_an_error_once_patience_has_run_out(server):
    with pytest.raises(OutlastError, match="broke off"):
        Client(server.url, "key", patience=0).account()


def test_a_stream_that_breaks_off_is_an_error_and_is_not_asked_for_again(server):
    with pytest.raises(OutlastError, match="broke off"):
        list(Client(server.url, "key").open("r-1").metrics())
    assert server.requests == 1


def test_the_key_does_not_follow_a_redirect(server):
    server.requests, server.status = 1, 302
    with pytest.raises(InputError, match=r"answered 302 Found\. Check OUTLAST_URL"):
        Client(server.url, "key").account()
    assert (server.requests, server.path) == (2, "/api/me")


def test_a_name_made_of_dots_stays_in_its_place_in_the_path(server):
    server.requests = 1
    Client(server.url, "key").open("..").status()
    assert server.path == "/api/runs/%2E%2E"


def test_a_file_that_changes_its_size_while_it_is_sent_ends_in_no_traceback(server, tmp_path):
    size = 64 << 20  # more than the sockets hold, so that the server changes the file before its end is read
    server.file = tmp_path / "rows.jsonl"
    server.file.touch()
    os.truncate(server.file, size)
    connection = Connection(server.url, "key", 0)
    server.new_size = size + 1
    assert connection.request("PUT", "/files", server.file) == size
    server.new_size = 1
    with pytest.raises(InputError, match=r"rows\.jsonl became shorter"):
        connection.request("PUT", "/files", server.file)
