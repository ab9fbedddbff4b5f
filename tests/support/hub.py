"""As much of the hub's upload API as one commit of small files needs, on loopback."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_made_up_for_tests"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self._is_allowed():
            return
        if self.path.endswith("/auth-check/write"):
            self._reply(200 if self.server.may_write else 403, {})
        elif "/tree/" not in self.path:
            self._reply(200, {"id": "me/model", "private": self.server.visibility == "private"})
        else:
            self._reply(200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self._is_allowed():
            return
        if not self.server.may_write:
            self._reply(403, {"error": "Forbidden"})
        elif self.path.endswith("/repos/create"):
            self.server.created = asked = json.loads(body)
            self.server.visibility = self.server.visibility or asked["visibility"]
            self._reply(200, {"url": f"{self.server.url}/{asked['organization'] or 'me'}/{asked['name']}"})
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self._reply(200, {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path and self.server.busy:
            self.server.busy -= 1
            self._reply(503, {"error": "Try again"})
        elif "/commit/" in self.path:
            self._commit(map(json.loads, body.splitlines()))
        else:
            self._reply(200, {})

    def _is_allowed(self):
        if not (allowed := self.headers["Authorization"] == f"Bearer {TOKEN}"):
            self._reply(401, {"error": "Invalid credentials"})
        return allowed

    def _commit(self, lines):
        for line in lines:
            if line["key"] == "file":
                self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[line["value"]["path"]]
        self._reply(200, {"commitUrl": f"{self.server.url}/me/model/commit/1", "commitOid": "1"})

    def _reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(monkeypatch):
    """The server, with the repository's `files` and what was `created`."""
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.files, server.created = f"http://127.0.0.1:{server.server_port}", {}, None
        server.may_write, server.visibility = True, None
        server.busy = 0
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
