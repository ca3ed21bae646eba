"""A Hugging Face Hub on loopback, which serves the folders that it is given."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

COMMIT = "c0ffee" * 6 + "c0de"
TOKEN = "hf_only_for_tests"


class Hub(ThreadingHTTPServer):
    """Names that contain `gated` or `private` need TOKEN. Datasets are served from `models` too."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models: dict[str, Path] = {}
        self.commit = COMMIT
        self.requests: list[str] = []
        self.downloads: list[str] = []
        self.is_broken = False
        self.lists_commits = True
        self.faults: dict[str, list[tuple[int, dict]]] = {}
        """By a part of `METHOD path`, the status and headers of the next answers. 0 drops the connection."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        self.server.requests.append(self.path)
        for part, answers in self.server.faults.items():
            if answers and part in f"{self.command} {self.path}":
                status, headers = answers.pop(0)
                return self._answer(status, **headers) if status else None
        path = re.sub("^(/api)?/(models|datasets)", "", unquote(urlparse(self.path).path))
        owner, model, *rest = path.strip("/").split("/")
        action, revision, *file = rest or ["revision", "main"]
        folder, commit = self.server.models.get(f"{owner}/{model}"), self.server.commit
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if self.server.is_broken:
            self._answer(403)
        elif not folder or ("private" in model and not allowed):
            self._answer(401, error="RepoNotFound")
        elif revision not in ("main", commit):
            self._answer(404, error="RevisionNotFound")
        elif action != "resolve" and revision == commit and not self.server.lists_commits:
            self._answer(404)
        elif action == "revision":
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
            self._answer(200, json.dumps({"id": f"{owner}/{model}", "sha": commit, "siblings": files}).encode())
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
        return None

    do_HEAD = do_GET

    def _answer(self, status: int, body: bytes = b"", error: str = "", **more: str) -> None:
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": f'"{_tag(body)}"',
            "X-Repo-Commit": self.server.commit,
            "X-Error-Code": error,
        }
        for name, value in (headers | more).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_) -> None:
        pass


def _tag(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()
