"""A mirror of the Hub on the loopback interface, which answers 404 for every tree."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "user/model"


class Hub:
    """Serves the folder `remote` as every branch of one repository."""

    def __init__(self, folder):
        self.remote, self.cache = folder / "remote", folder / "cache"
        self.commit, self.lists_files = "a" * 40, True
        self.requests, self.sent_bytes, self.takes_ranges = [], 0, True
        self.refusals = {}
        """An answer for every path that has some text."""

    def fetched(self):
        return sorted(path.name for path in self.cache.glob("*/snapshots/*/**/*.*"))

    def answer(self, path):
        """The status, headers and body."""
        self.requests.append(path)
        for text, refusal in self.refusals.items():
            if text in path:
                return *refusal, b""
        if NAME not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        files = {p.relative_to(self.remote).as_posix(): p for p in self.remote.rglob("*.*")}
        kind, _, rest = path.partition(f"{NAME}/")[2].partition("/")
        name = rest.partition("/")[2]
        if path.startswith("/api/") and kind in ("", "revision") and self.lists_files:
            siblings = [{"rfilename": name} for name in files]
            return (
                200,
                {},
                json.dumps({"id": NAME, "sha": self.commit, "siblings": siblings}).encode(),
            )
        if kind == "resolve" and name in files:
            body = files[name].read_bytes()
            etag = hashlib.sha256(body).hexdigest()
            return 200, {"X-Repo-Commit": self.commit, "ETag": f'"{etag}"'}, body
        return 404, {}, b""


@contextmanager
def serving(folder, monkeypatch):
    from huggingface_hub import constants, hf_api

    hub = Hub(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(unquote(urlsplit(self.path).path))
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if span and status == 200 and hub.takes_ranges:
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
            hub.sent_bytes += len(body) * (self.command == "GET")
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def stop():
        server.shutdown()
        server.server_close()

    hub.stop, hub.url = stop, url
    try:
        yield hub
    finally:
        stop()
