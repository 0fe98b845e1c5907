"""Every wait ends, and a request that is short of memory fails no other. The limits are lowered."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from server.running import KEY, serving
from text import chat_model
from text.chat_model import greedy, user

TEXT = "/v1/completions"
HEAD = f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: "


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return chat_model.save(folder, 100_000)


@pytest.fixture(scope="module")
def server(folder, model):
    lowered = {"REQUEST_SECONDS": 2, "UNREAD_SECONDS": 1, "CONNECTIONS": 80, "PING_SECONDS": 0.01}
    with serving(folder, folder / "log", "--exact", "--cache-size=1MB", **lowered) as server:
        yield server


def connect(server, sent):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(sent.encode())
    return connection


def test_a_request_that_never_arrives(server):
    with (
        connect(server, "") as a,
        connect(server, HEAD) as b,
        connect(server, HEAD + "9\r\n\r\n{") as c,
    ):
        assert (a.recv(99), b.recv(99)) == (b"", b"")
        assert c.recv(99).startswith(b"HTTP/1.1 408")


def test_a_stream_that_is_never_read(server):
    fields = {"prompt": ["a"] * 16, "n": 128, "max_tokens": 200, "logprobs": 20, "stream": True}
    body = json.dumps(fields)
    with connect(server, f"{HEAD}{len(body)}\r\n\r\n{body}") as connection:
        received = connection.recv(12)
        while f"{TEXT} 499" not in server.log.read_text():
            server.answer(TEXT, {"prompt": "a", "max_tokens": 1})
        server.wait_for_load(0)
        with suppress(ConnectionError):
            while part := connection.recv(1 << 20):
                received = received[:12] + part
    assert received.startswith(b"HTTP/1.1 200")
    assert b"[DONE]" not in received


LONG = {"properties": {"text": {"type": "string", "pattern": "^[a-z]{600}$"}}, "required": ["text"]}
FORCED = {"messages": [user("Hi")], "stream": True, "temperature": 0, "tool_choice": "required"}


@pytest.mark.parametrize(
    ("path", "fields", "sign"),
    [
        (
            "chat/completions",
            {"tools": [{"function": {"name": "f", "parameters": LONG}}]},
            ": ping",
        ),
        (
            "messages",
            {"tools": [{"name": "f", "input_schema": LONG}], "tool_choice": {"type": "any"}},
            "event: ping",
        ),
        (
            "responses",
            {"tools": [{"type": "function", "name": "f", "parameters": LONG}], "input": "Hi"},
            "event: response.in_progress",
        ),
    ],
    ids=["chat", "messages", "responses"],
)
def test_a_stream_is_not_silent_during_a_long_call(server, path, fields, sign):
    _, text = server.exchange(f"/v1/{path}", FORCED | fields)
    before, _ = re.split("[a-z]{600}", text, maxsplit=1)
    assert before.count(sign) > 3


def test_idle_connections_make_room_for_new_ones(server):
    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(connect(server, ""))
        server.answer(TEXT, {"prompt": "a", "max_tokens": 1})


def test_a_small_cache_finishes_64_long_answers_unchanged_and_refuses_what_cannot_fit(
    server, model
):
    def ask(index):
        prompt = "a" * 50_000 if index == 9 else f"Client {index % 2}"
        return server.request(TEXT, {"prompt": prompt, "max_tokens": 150, "temperature": 0})

    with ThreadPoolExecutor(64) as pool:
        results = dict(enumerate(pool.map(ask, range(64))))
    status, refusal = results.pop(9)
    assert (status, refusal["error"]["code"]) == (400, "context_length_exceeded")
    assert "the cache has 1.0 MB" in refusal["error"]["message"]
    expected = [greedy(model, list(f"Client {index}".encode()), 150) for index in range(2)]
    for index, (_, answer) in results.items():
        assert answer["choices"][0]["text"] == expected[index % 2]
    assert "bitlathe_preemptions_total 0.0" not in server.exchange("/metrics")[1]


def test_a_step_that_does_not_end_fails_health_and_then_its_request(folder, model, tmp_path):
    hang = (
        "import time, bitlathe._engine.scheduler as it; it.Scheduler.step = lambda _: time.sleep(4)"
    )
    lowered = {"STUCK_SECONDS": 1, "PROGRESS_SECONDS": 2}
    with serving(folder, tmp_path / "log", before=hang, **lowered) as server:
        assert server.request("/health")[0] == 200
        for path, body, code in [(TEXT, {"prompt": "a"}, "timeout"), ("/health", None, "stuck")]:
            status, answer = server.request(path, body)
            assert (status, answer["error"]["code"]) == (503, code)


def test_a_template_that_loops_fails_only_its_own_request(folder, model, tmp_path):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template = tmp_path / "template.jinja"
    text = (
        f"{{% if messages[0].content == 'loop' %}}{loops}{{% endif %}}{{{{ messages[0].content }}}}"
    )
    template.write_text(text, encoding="utf-8-sig")
    with serving(folder, tmp_path / "log", "--exact", "--chat-template", template) as server:

        def ask(text):
            body = {"messages": [user(text)], "max_tokens": 8, "temperature": 0}
            return server.request("/v1/chat/completions", body)

        with ThreadPoolExecutor(2) as pool:
            (status, refusal), (_, answer) = pool.map(ask, ["loop", "Hi"])
    assert (status, "chat template failed" in refusal["error"]["message"]) == (400, True)
    assert answer["choices"][0]["message"]["content"] == greedy(model, list(b"Hi"), 8)
