"""Reasoning, tools and formats in each API, from a model that follows a script.

Its server has no key, and also holds an embedder and a reranker.
"""

import json
from typing import Literal

import pydantic
import pytest
import torch
import transformers as tf
from docs.pages import examples
from models.zoo import SMALL
from sentence_transformers import CrossEncoder
from server import scripted
from server.running import serving
from server.scripted import DOUBT, TEXT, THOUGHT
from text.chat_model import VOCABULARY, make_tokenizer, user
from text.speaking import tool

import bitlathe

HI, PAGE = [user("Hi")], "https://app.example"
WEATHER = tool("weather", {"city": {"type": "string"}}, ["city"])
FUNCTION, ROME = WEATHER["function"], {"city": "Rome"}
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    scripted.save(folder / "chat")
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "num_attention_heads": 2, "max_position_embeddings": 64}
    config = tf.BertConfig(**SMALL, **sizes, num_labels=1, initializer_range=0.2)
    tokenizer = make_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<|endoftext|>", None
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    for name, kind in {"embed": tf.BertModel, "rank": tf.BertForSequenceClassification}.items():
        (model := kind(config)).save_pretrained(folder / f"float-{name}")
        tokenizer.save_pretrained(folder / f"float-{name}")
        bitlathe.quantize(model, bits=8)
        bitlathe.save(model, folder / name, tokenizer=tokenizer)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = [folder / "embed", folder / "rank", "--exact", "--allow-origin", PAGE]
    with serving(folder / "chat", folder / "log", *options, key=None) as server:
        yield server


def message(server, messages=HI, **options):
    """The same whole and streamed."""
    options |= {"model": "chat", "messages": messages, "seed": 0}
    whole = server.client.chat.completions.create(**options).choices[0]
    chunks = server.client.chat.completions.create(**options, stream=True)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    found = whole.message.to_dict()
    for field in ("reasoning_content", "content"):
        assert "".join(it.get(field, "") for it in deltas) == (found.get(field) or "")
    calls = [it["function"] for it in found.get("tool_calls", ())]
    assert [call["function"] for it in deltas for call in it.get("tool_calls", ())] == calls
    calls = [(call["name"], json.loads(call["arguments"])) for call in calls]
    return found.get("reasoning_content"), found["content"], calls


def test_reasoning_comes_apart(server):
    assert message(server) == (THOUGHT, TEXT, [])
    usage = server.answer(CHAT, {"messages": HI})["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]) == (
        5,
        2,
    )


def test_reasoning_can_be_turned_off(server):
    assert message(server, reasoning_effort="none") == (None, "Hi!!", [])
    variables = {"chat_template_kwargs": {"enable_thinking": False}}
    assert message(server, extra_body=variables) == (None, "Hi!!", [])
    answer = server.answer(MESSAGES, {"messages": HI, "thinking": {"type": "disabled"}})
    assert answer["content"] == [{"type": "text", "text": "Hi!!"}]


def test_a_budget_ends_the_thought(server):
    found = message(server, extra_body={"thinking_token_budget": 0}, max_tokens=12)
    assert found[0] == "A greeting"
    assert found[1].startswith('"Rome')


def test_only_the_call_that_the_model_meant_is_returned(server):
    for offered in (WEATHER, WEATHER | {"function": FUNCTION | {"strict": True}}):
        assert message(server, tools=[offered]) == (DOUBT, None, [("weather", ROME)])


def test_a_forced_tool(server):
    tools = [WEATHER, tool("count", {"n": {"enum": [7]}}, ["n"])]
    named, expected = {"type": "function", "function": {"name": "count"}}, [("count", {"n": 7})]
    assert message(server, tools=tools, tool_choice=named) == (DOUBT, None, expected)
    assert message(server, tools=tools[1:], tool_choice="required") == (DOUBT, None, expected)


class Verdict(pydantic.BaseModel):
    colour: Literal["red"]
    reasons: list[str]


def test_a_format_follows_the_thought(server):
    parse = server.client.chat.completions.parse
    found = parse(model="chat", messages=HI, response_format=Verdict).choices[0].message
    assert (found.reasoning_content, found.parsed.colour) == (THOUGHT, "red")
    answer = server.client.responses.parse(model="chat", input="Hi", text_format=Verdict)
    assert answer.output_parsed.colour == "red"
    assert json.loads(message(server, response_format={"type": "json_object"})[1]) == {
        "Rome": "Rome"
    }


def test_the_manuals_second_example(server, capsys):
    code = examples("docs/serving.md")[1].code
    exec(code, {"client": server.client, "model": "chat", "messages": HI})
    assert "country=" in capsys.readouterr().out


def test_a_tool_loop_through_responses(server):
    tools = [{"type": "function", **FUNCTION, "strict": False}, {"type": "web_search"}]
    with server.client.responses.stream(model="chat", input=HI, tools=tools) as stream:
        events = list(stream)
        thought, call = stream.get_final_response().output
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [it.delta for it in events if it.type == "response.reasoning_text.delta"]
    assert "".join(deltas) == thought.content[0].text == DOUBT
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", ROME)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    items = [*HI, thought.to_dict(), call.to_dict(), result]
    answer = server.client.responses.create(model="chat", input=items, tools=tools)
    assert (answer.output_text, answer.status) == ("It is sunny.", "completed")
    type(answer).model_validate(answer.to_dict())


def test_a_stream_of_messages(server):
    tools = [{"name": "weather", "input_schema": FUNCTION["parameters"]}]
    events = server.events(MESSAGES, {"messages": HI, "tools": tools, "max_tokens": 99})
    steps = list(
        dict.fromkeys((it["type"].removeprefix("content_block_"), it.get("index")) for it in events)
    )
    blocks = [(kind, index) for index in (0, 1) for kind in ("start", "delta", "stop")]
    assert steps == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    deltas = [it["delta"] for it in events if it["type"] == "content_block_delta"]
    assert "".join(it.get("thinking", "") for it in deltas) == DOUBT
    assert json.loads("".join(it.get("partial_json", "") for it in deltas)) == ROME
    assert (events[-2]["delta"]["stop_reason"], events[-2]["usage"]["output_tokens"]) == (
        "tool_use",
        5,
    )


def test_anthropics_errors(server):
    status, answer = server.request(MESSAGES, {"messages": [user("a" * 100_000)]})
    assert (status, answer["type"], answer["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert answer["error"]["message"].startswith("prompt is too long")
    status, answer = server.request(MESSAGES, {"model": "other", "messages": HI})
    assert (status, answer["error"]["type"]) == (404, "not_found_error")


def test_reranking_scores_as_sentence_transformers_does(server, folder):
    model, documents = (
        CrossEncoder(str(folder / "float-rank"), device="cpu"),
        ["Rome", "Oslo is cold", "é"],
    )
    bitlathe.quantize(model.model, bits=8, exact=True)
    expected = model.rank("Italy?", documents, top_k=2)
    found = server.answer("/v1/rerank", {"query": "Italy?", "documents": documents, "top_n": 2})
    assert [it["index"] for it in found["results"]] == [it["corpus_id"] for it in expected]
    scores = [it["relevance_score"] for it in found["results"]]
    assert scores == pytest.approx([it["score"] for it in expected], abs=1e-5)

    body = {"query": "Italy?", "documents": ["a", "long " * 20]}
    assert (
        "document 1 with the query has" in server.request("/v1/rerank", body)[1]["error"]["message"]
    )
    assert len(server.answer("/v1/rerank", body | {"truncate": True})["results"]) == 2


def test_each_route_finds_its_model(server, folder):
    names = [str(folder / name) for name in ("chat", "embed", "rank")]
    assert [card.id for card in server.client.models.list()] == names
    assert server.answer("/v1/embeddings", {"input": "a"})["model"] == names[1]
    assert server.request("/v1/embeddings", {"input": "a", "model": "rank"})[0] == 400


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": f"{PAGE}.other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example:8000"}, 403),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": PAGE}, 200),
    ],
    ids=str,
)
def test_a_web_page_is_refused_unless_it_is_named(server, headers, status):
    for path, body in [(CHAT, {"messages": HI}), ("/v1/models", None), ("/metrics", None)]:
        response, _ = server.exchange(path, body, headers=headers)
        assert response.status == status
        allowed = PAGE if headers.get("Origin") == PAGE else None
        assert response.headers["Access-Control-Allow-Origin"] == allowed


def test_a_named_pages_preflight(server):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    with server.connect() as connection:
        connection.request("OPTIONS", CHAT, headers={"Origin": PAGE, **asked})
        response = connection.getresponse()
    assert (response.status, response.headers["Access-Control-Allow-Headers"]) == (200, "x-api-key")
