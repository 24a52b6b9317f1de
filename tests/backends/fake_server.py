"""A loopback stand-in for a paid service, which injects faults on request."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from martingale_trl.backends.openai_backend import CHECK_MESSAGES

TRACE = "P = 0.6\nThe signs agree.\nP = 0.7"


@dataclass
class Reply:
    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    fault: str | None = None
    """`hang`, `half` (of the body) or `drop` (the connection)."""


def completion(content=TRACE, finish_reason="stop", logprobs=None, **message):
    choice = {
        "message": {"content": content, **message},
        "finish_reason": finish_reason,
        "logprobs": logprobs,
    }
    return Reply({"choices": [choice], "usage": {"prompt_tokens": 11, "completion_tokens": 7}})


def failure(status, message, code=None, **headers):
    return Reply({"error": {"message": message, "code": code}}, status, {"Retry-After": "0", **headers})


class FakeServer(ThreadingHTTPServer):
    """POSTs get the replies in `script` first, then `respond(body)`. A dry run's request is kept apart."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.respond = [], lambda body: completion()
        self.owner, self.list_reply = "someone", None
        self.checks, self.check_reply = [], completion("OK")
        self.bodies, self.paths, self.headers, self.unloaded = [], [], [], []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill their clients."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        self._send(self.server.list_reply or Reply({"data": [{"id": "m", "owned_by": self.server.owner}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("messages") == CHECK_MESSAGES:
            self.server.checks.append(body)
            return self._send(self.server.check_reply)
        if self.path.endswith("/unload_lora_adapter"):
            self.server.unloaded.append(body["lora_name"])
            return self._send(Reply("Success"))
        self.server.bodies.append(body)
        self.server.paths.append(self.path)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        self._send(self.server.script.pop(0) if self.server.script else self.server.respond(body))

    def _send(self, reply):
        if reply.fault == "hang":
            self.server.closing.wait()
        if reply.fault in ("hang", "drop"):
            return
        is_text = isinstance(reply.body, str)
        data = (reply.body if is_text else json.dumps(reply.body)).encode()
        self.send_response(reply.status)
        kind = "text/plain" if is_text else "application/json"
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if reply.fault == "half" else data)

    def log_message(self, *_):
        pass
