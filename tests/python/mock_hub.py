"""A hub on the loopback that takes uploads. Its Xet store is a folder."""

import base64
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

TOKEN, READ_TOKEN = "hf_write", "hf_read"
COMMIT = "0123456789abcdef0123456789abcdef01234567"


@dataclass
class Repository:
    private: bool = False
    files: dict[str, bytes | str] = field(default_factory=lambda: {".gitattributes": b"the hub's"})
    """The content of each file or, for one in Xet, its SHA-256."""
    commits: int = 0


class MockHub(ThreadingHTTPServer):
    def __init__(self, store: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.store = f"local://{store}"
        self.repositories: dict[str, Repository] = {}
        self.transfer = "xet"
        self.large_file_mode = "lfs"
        self.refuses_commit: Callable[[], bool] = lambda: False

    def answer(self, path: str, token: str, body: bytes) -> tuple[int, Any]:
        if path == "/api/validate-yaml":
            return 200, {}
        if token not in (TOKEN, READ_TOKEN):
            return 401, {"error": "Invalid credentials"}
        if path == "/api/repos/create":
            return self.create(json.loads(body), token)
        found = re.match(r"(?:/api/models)?/([^/]+/[^/.]+)(?:\.git)?/?([^/]*)", path)
        if not found or found[1] not in self.repositories:
            return 404, {"error": "Repository not found"}
        name, route = found.groups()
        repository = self.repositories[name]
        if route in ("", "revision"):
            return 200, {"id": name, "sha": COMMIT, "private": repository.private}
        if route == "tree":
            entry = {"type": "file", "size": 1, "oid": COMMIT}
            return 200, [entry | {"path": file} for file in repository.files]
        if token != TOKEN:
            return 403, {"error": "This token may only read"}
        if route == "preupload":
            return 200, {"files": [self.classify(it["path"]) for it in json.loads(body)["files"]]}
        if route == "info":
            return 200, {"transfer": self.transfer, "objects": json.loads(body)["objects"]}
        if route == "xet-write-token":
            return 200, {"accessToken": "xet", "exp": 2**32 - 1, "casUrl": self.store}
        if route == "commit" and not self.refuses_commit():
            return self.commit(name, [json.loads(line) for line in body.splitlines()])
        return 400, {"error": "The mock refuses this"}

    def create(self, request: dict[str, Any], token: str) -> tuple[int, Any]:
        name = f"{request['organization']}/{request['name']}"
        if name in self.repositories:
            return 409, {"url": f"{self.endpoint}/{name}"}
        if token != TOKEN:
            return 403, {"error": "This token may only read"}
        private = request.get("private") or request.get("visibility") == "private"
        self.repositories[name] = Repository(private)
        return 200, {"url": f"{self.endpoint}/{name}"}

    def classify(self, path: str) -> dict[str, object]:
        mode = self.large_file_mode if path.endswith(".safetensors") else "regular"
        return {"path": path, "uploadMode": mode, "shouldIgnore": False}

    def commit(self, name: str, lines: list[dict[str, Any]]) -> tuple[int, Any]:
        repository = self.repositories[name]
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                repository.files[value["path"]] = value["oid"]
            elif key == "deletedFile":
                del repository.files[value["path"]]
        repository.commits += 1
        return 200, {"commitUrl": f"{self.endpoint}/{name}/commit/{COMMIT}", "commitOid": COMMIT}


class Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = self.server.answer(self.path.split("?")[0], token, body)
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        if "casUrl" in answer:
            self.send_header("X-Xet-Cas-Url", answer["casUrl"])
            self.send_header("X-Xet-Access-Token", answer["accessToken"])
            self.send_header("X-Xet-Token-Expiration", answer["exp"])
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET

    def log_message(self, *_: object) -> None:
        pass
