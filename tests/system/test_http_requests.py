"""Requests to servers and proxies that the tests start on loopback."""

import logging
import os
import ssl
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest

from outlast.system.http_requests import send_request


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.seen.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(302 if self.path == "/moved" else 204)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def start_server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def start(tls=None):
        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Recorder))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen = []
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


def post(url, body=b"body"):
    with send_request("POST", url, {}, body, timeout_seconds=60) as response:
        return response.status_code


def test_a_redirect_is_returned_and_not_followed(start_server):
    server = start_server()
    assert post(f"http://{server.address}/moved") == 302
    assert server.seen == [("/moved", b"body")]


def test_a_file_is_sent_whole_with_its_length(start_server, tmp_path):
    server, content = start_server(), os.urandom(300_000)
    (tmp_path / "file").write_bytes(content)
    with (tmp_path / "file").open("rb") as file:
        assert post(f"http://{server.address}/", file) == 204
    assert server.seen == [("/", content)]


def test_no_log_has_the_url_at_any_level(start_server, caplog):
    caplog.set_level(logging.DEBUG)
    assert post(f"http://{start_server().address}/t0ken?code=t0ken") == 204
    assert caplog.records and "t0ken" not in caplog.text


def test_the_proxy_is_used_unless_no_proxy_lists_the_host(start_server, monkeypatch):
    proxy, server = start_server(), start_server()
    monkeypatch.setenv("http_proxy", proxy.address)
    post(f"http://{server.address}/first")
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    post(f"http://{server.address}/second")
    assert (proxy.seen, server.seen) == ([(f"http://{server.address}/first", b"body")], [("/second", b"body")])


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(start_server, monkeypatch):
    server = start_server()
    monkeypatch.setenv("http_proxy", f"gopher://ada:made-up@{server.address}")
    with pytest.raises(httpx2.ProxyError, match="http_proxy must be") as raised:
        post(f"http://{server.address}/")
    assert "made-up" not in str(raised.value) and not server.seen


def test_a_certificate_is_trusted_only_if_the_machine_trusts_it(start_server, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    url = f"https://{start_server(tls).address}/"
    with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        post(url)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert post(url) == 204
