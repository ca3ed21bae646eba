"""A Hugging Face Hub on loopback, which serves the folders that it is given."""

import base64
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
        self.uploads: dict[str, dict[str, bytes]] = {}
        self.is_private: dict[str, bool] = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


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
        if (name := f"{owner}/{model}") in self.server.is_private:
            return self._of_uploads(name, action, "/".join(file))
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

    def _of_uploads(self, name: str, action: str, file: str) -> None:
        files = self.server.uploads.get(name, {})
        if action == "resolve":
            return self._answer(200, files[file]) if file in files else self._answer(404, error="EntryNotFound")
        tree = [{"type": "file", "path": path, "size": len(data), "oid": _tag(data)} for path, data in files.items()]
        about = {"id": name, "sha": COMMIT, "private": self.server.is_private[name]}
        return self._answer(200, json.dumps(tree if action == "tree" else about).encode())

    def do_POST(self) -> None:
        """Making a repository, and a commit whose files are all sent in line."""
        lines = list(map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines()))
        *_, owner, model, action, _ = ["", "", *urlparse(self.path).path.split("/")]
        body, name, status, reply = lines[0], f"{owner}/{model}", 200, {}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status = 401
        elif self.path.endswith("/repos/create"):
            name = f"{body['organization']}/{body['name']}"
            status, reply = 409 if name in self.server.is_private else 200, {"url": f"{self.server.url}/{name}"}
            self.server.is_private.setdefault(name, body.get("private") or body.get("visibility") == "private")
        elif action == "preupload":
            reply = {
                "files": [{"path": it["path"], "uploadMode": "regular", "shouldIgnore": False} for it in body["files"]]
            }
        elif action == "commit" and body["value"].get("parentCommit") not in (None, self.server.commit):
            status = 412
        elif action == "commit":
            for line in lines:
                if line["key"] == "deletedFile":
                    del self.server.uploads[name][line["value"]["path"]]
            files = [line["value"] for line in lines if line["key"] == "file"]
            self.server.uploads.setdefault(name, {}).update(
                {it["path"]: base64.b64decode(it["content"]) for it in files}
            )
            reply = {"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        self._answer(status, json.dumps(reply).encode())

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
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_) -> None:
        pass


def _tag(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()
