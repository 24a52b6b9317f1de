"""A loopback stand-in for the parts of the Hugging Face Hub that a push or a job touches."""

import base64
import hashlib
import json
import math
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tenacity import wait_none

TOKEN = "hf_standInToken0123456789"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0
    is_writable: bool = True


class FakeHub(ThreadingHTTPServer):
    """A request whose path holds a key of `faults` gets that status, or with None a dropped connection.

    Each such request uses up one of `n_faults`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large_files, self.faults, self.jobs = {}, {}, {}, []
        self.role, self.n_faults = "write", math.inf
        self.received = b""
        """Every request's path and body."""

    def whoami(self, body):
        return {"name": "me", "orgs": [{"name": "Lab"}], "auth": {"accessToken": {"role": self.role}}}

    def create(self, body):
        asked = json.loads(body)
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(private=asked.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def info(self, body, name):
        if name not in self.repos:
            return 404, {"error": "RepoNotFound"}
        repo = self.repos[name]
        return {"id": name, "private": repo.private, "sha": f"{repo.commits:040x}"}

    def tree(self, body, name):
        return [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in self.repos[name].files]

    def may_write(self, body, name):
        return {} if self.repos[name].is_writable else (403, {"error": "no write access"})

    def preupload(self, body, name):
        def answer(path):
            large, old = path.endswith((".safetensors", ".png", ".bin")), self.repos[name].files.get(path)
            if old is not None:
                old = (
                    hashlib.sha256(old) if large else hashlib.sha1(b"blob %d\0%s" % (len(old), old))
                ).hexdigest()
            return {
                "path": path,
                "uploadMode": "lfs" if large else "regular",
                "shouldIgnore": path.encode() in self.repos[name].files.get(".gitignore", b"").split(),
                "oid": old,
            }

        return {"files": [answer(file["path"]) for file in json.loads(body)["files"]]}

    def batch(self, body):
        return {
            "objects": [
                each | {"actions": {"upload": {"href": f"{self.url}/large/{each['oid']}"}}}
                for each in json.loads(body)["objects"]
            ]
        }

    def store(self, body):
        self.large_files[hashlib.sha256(body).hexdigest()] = body
        return {}

    def commit(self, body, name):
        repo = self.repos[name]
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
                self.received += repo.files[value["path"]]
            elif kind == "lfsFile":
                repo.files[value["path"]] = self.large_files[value["oid"]]
            elif kind == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        oid = f"{repo.commits:040x}"
        return {"commitUrl": f"{self.url}/{name}/commit/{oid}", "commitOid": oid}

    def job(self, body):
        self.jobs.append(json.loads(body))
        owner = {"id": "1", "name": "me", "type": "user"}
        return {"id": "job1", "owner": owner, "status": {"stage": "RUNNING"}}

    def download(self, name, folder):
        for path, content in self.repos[name].files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        return folder


_ROUTES = {
    r"GET /api/whoami-v2": FakeHub.whoami,
    r"POST /api/repos/create": FakeHub.create,
    r"POST /api/validate-yaml": lambda hub, body: {},
    r"GET /api/models/([^/]+/[^/]+)(?:/revision/\w+)?": FakeHub.info,
    r"GET /api/models/(.+)/tree/\w+": FakeHub.tree,
    r"GET /api/models/(.+)/auth-check/write": FakeHub.may_write,
    r"POST /api/models/(.+)/preupload/main": FakeHub.preupload,
    r"POST /.+\.git/info/lfs/objects/batch": FakeHub.batch,
    r"PUT /large/.+": FakeHub.store,
    r"POST /api/models/(.+)/commit/main": FakeHub.commit,
    r"POST /api/jobs/me": FakeHub.job,
}


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received += self.path.encode() + body
        reply = 404, {"error": f"the stand-in has no {self.command} {path}"}
        if hub.n_faults and (faults := [status for part, status in hub.faults.items() if part in path]):
            hub.n_faults -= 1
            if faults[0] is None:
                return
            reply = faults[0], {"error": f"injected, for {self.headers.get('Authorization')}"}
        elif self.command != "PUT" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            reply = 401, {"error": "Invalid credentials"}
        else:
            for route, respond in _ROUTES.items():
                if match := re.fullmatch(route, f"{self.command} {path}"):
                    reply = respond(hub, body, *match.groups())
        status, content = reply if isinstance(reply, tuple) else (200, reply)
        data = json.dumps(content).encode()
        self.send_response(status)
        if content == {"error": "RepoNotFound"}:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_POST = do_PUT = _answer

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(monkeypatch):
    """Also points every default of the client at the stand-in, with a made-up token."""
    from huggingface_hub import constants
    from huggingface_hub.hf_api import api

    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no-stored-token")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # The stand-in speaks Git LFS.
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        template = f"{hub.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(api, "endpoint", hub.url)
        monkeypatch.setattr("martingale_trl.runs.publishing.hub._RETRY_WAIT", wait_none())
        try:
            yield hub
        finally:
            hub.shutdown()
