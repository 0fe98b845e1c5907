"""A real server process on loopback."""

import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import openai

KEY = "s3cret"
_MAIN = """
from bitlathe._cli import main
from bitlathe._server import limits
for name, value in {}.items():
    setattr(limits, name, type(getattr(limits, name))(value))
main()
"""


class Server:
    def __init__(self, process, name, port, log):
        self.process, self.name, self.port, self.log = process, name, port, log
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120
        )

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def send(self, connection, path, body, key=KEY, headers=()):
        body = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        connection.request(method, path, body, {"Authorization": f"Bearer {key}", **dict(headers)})

    def exchange(self, path, body=None, key=KEY, headers=()):
        with self.connect() as connection:
            self.send(connection, path, body, key, headers)
            response = connection.getresponse()
            return response, response.read().decode()

    def request(self, *arguments, **options):
        response, text = self.exchange(*arguments, **options)
        return response.status, json.loads(text)

    def answer(self, path, body):
        status, answer = self.request(path, body)
        assert status == 200, answer
        return answer

    def events(self, path, body):
        """Of a stream in which each event is named for its type."""
        response, text = self.exchange(path, body | {"stream": True})
        assert response.status == 200, text
        found = [
            (name, json.loads(data))
            for name, data in re.findall("event: (.*)\ndata: (.*)\n\n", text)
        ]
        assert all(name == data["type"] for name, data in found)
        return [data for _, data in found]

    def wait_for_load(self, count):
        deadline = time.monotonic() + 60
        while (load := self.request("/health")[1]["in_flight"]) != count:
            assert time.monotonic() < deadline, f"{load} in flight"
            time.sleep(0.01)


@contextmanager
def serving(folder, log, *options, key=KEY, before="", **limits):
    """At the end SIGTERM must stop it cleanly, and it must have logged no exception."""
    command = [sys.executable, "-c", before + _MAIN.format(limits), "serve", folder, "--port=0"]
    command += ["--api-key", key] if key else []
    with log.open("w") as file, subprocess.Popen([*command, *options], stderr=file) as process:
        try:
            while not (found := re.search(r"at http://127.0.0.1:(\d+)/v1\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            server = Server(process, str(folder), int(found[1]), log)
            with server.client:
                yield server
            process.terminate()
            assert process.wait(60) == 0 or sys.platform == "win32"  # there, this kills it
            assert "Traceback" not in log.read_text(), log.read_text()
        finally:
            process.kill()
