"""A stand-in for S3 and Azure Blob Storage on loopback, for the answers that a healthy server never gives.

The errors have the form and the codes of S3's "Error responses" page.
"""

import re
import socket
import threading
import time
from collections import namedtuple
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

Request = namedtuple("Request", "line headers time")
SILENCE = "silence"


def error(status, code, message="", more=""):
    fields = f"<Code>{code}</Code><Message>{message}</Message>{more}<RequestId>4442587FB7D0A2F9</RequestId>"
    return status, f'<?xml version="1.0" encoding="UTF-8"?>\n<Error>{fields}</Error>'.encode()


class ObjectServer(ThreadingHTTPServer):
    """`objects` are by `/bucket/key`. With `bytes_per_second`, all uploads share a link of that speed."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.parts, self.requests, self.scripted = {}, {}, [], []
        self.bytes_per_second, self.link, self.closing = None, threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, pattern, reply, times=1):
        """The next requests whose `METHOD /path?query` matches get this reply, and have no effect."""
        self.scripted += [(pattern, reply)] * times

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            super().handle()

    def _respond(self):
        line, body = f"{self.command} {self.path}", self._body()
        self.server.requests.append(Request(line, self.headers, time.monotonic()))
        with self.server.link:
            scripted = next((item for item in self.server.scripted if re.search(item[0], line)), None)
            if scripted:
                self.server.scripted.remove(scripted)
        reply = scripted[1] if scripted else self._act(body)
        if reply == SILENCE:
            return self.server.closing.wait()
        self.send_response(reply[0])
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string())
        self.send_header("Content-Length", str(len(reply[1])))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply[1])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _respond

    def _body(self):
        body = bytearray()
        while left := int(self.headers.get("Content-Length", 0)) - len(body):
            if not (piece := self.rfile.read(min(left, 1 << 16))):
                raise ConnectionResetError
            body += piece
            if self.server.bytes_per_second:
                with self.server.link:
                    time.sleep(len(piece) / self.server.bytes_per_second)
        return bytes(body)

    def _act(self, body):
        url, objects, parts = urlsplit(self.path), self.server.objects, self.server.parts
        query = parse_qs(url.query, keep_blank_values=True)
        if "list-type" in query:
            return 200, b"<ListBucketResult></ListBucketResult>"
        if "delete" in query:
            key = re.search(rb"<Key>(.*?)</Key>", body)[1]
            objects.pop(f"{url.path}/{key.decode()}", None)
            return 200, b"<DeleteResult><Deleted><Key>%s</Key></Deleted></DeleteResult>" % key
        if "uploads" in query:
            return 200, b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
        if "partNumber" in query:
            parts[int(query["partNumber"][0])] = body
        elif self.command == "POST":
            objects[url.path] = b"".join(parts[number] for number in sorted(parts))
            return 200, b'<CompleteMultipartUploadResult><ETag>"1"</ETag></CompleteMultipartUploadResult>'
        elif self.command == "PUT":
            if self.headers["If-None-Match"] and url.path in objects:
                return error(412, "PreconditionFailed")
            objects[url.path] = body
        elif self.command != "DELETE":
            return (200, objects[url.path]) if url.path in objects else error(404, "NoSuchKey")
        return 200, b""

    def log_message(self, *_):
        pass
