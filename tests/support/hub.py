"""A Hugging Face Hub on loopback, which serves the folders that it is given."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

COMMIT = "c0ffee" * 6 + "c0de"
TOKEN = "hf_only_for_tests"


class Hub(ThreadingHTTPServer):
    """Names that contain `gated` or `private` need TOKEN."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models: dict[str, Path] = {}
        self.requests: list[str] = []
        self.downloads: list[str] = []
        self.is_broken = False
        self.lists_commits = True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        self.server.requests.append(self.path)
        owner, model, *rest = urlparse(self.path).path.removeprefix("/api/models").strip("/").split("/")
        action, revision, *file = rest or ["revision", "main"]
        folder = self.server.models.get(f"{owner}/{model}")
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if self.server.is_broken:
            self._answer(403)
        elif not folder or ("private" in model and not allowed):
            self._answer(401, error="RepoNotFound")
        elif revision not in ("main", COMMIT):
            self._answer(404, error="RevisionNotFound")
        elif action != "resolve" and revision == COMMIT and not self.server.lists_commits:
            self._answer(404)
        elif action == "revision":
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
            self._answer(200, json.dumps({"id": f"{owner}/{model}", "sha": COMMIT, "siblings": files}).encode())
        elif action == "tree":
            files = [path for path in folder.rglob("*") if path.is_file()]
            entries = [
                {"path": str(path.relative_to(folder)), "size": path.stat().st_size, "oid": _tag(path.read_bytes())}
                for path in files
            ]
            self._answer(200, json.dumps([entry | {"type": "file"} for entry in entries]).encode())
        elif "gated" in model and not allowed:
            self._answer(401, error="GatedRepo")
        elif not folder.joinpath(*file).is_file():
            self._answer(404, error="EntryNotFound")
        else:
            self.server.downloads += ["/".join(file)] * (self.command == "GET")
            self._answer(200, folder.joinpath(*file).read_bytes())

    do_HEAD = do_GET

    def _answer(self, status: int, body: bytes = b"", error: str = "") -> None:
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": f'"{_tag(body)}"',
            "X-Repo-Commit": COMMIT,
            "X-Error-Code": error,
        }
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_) -> None:
        pass


def _tag(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()
