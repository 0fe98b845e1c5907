"""The `openai` client against a server process, with transformers' generation as the oracle."""

import http.client
import json
import os
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
import torch
from docs.pages import examples
from server.running import KEY, serving
from text import chat_model
from text.chat_model import CALL, OTHER_END, greedy, prompt_of, user

from bitlathe_core.decoder import PAGE

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CONTEXT, PARALLEL, QUEUE = 200_000, 8, 32
HI = [user("Hi")]
ENDLESS = {"messages": HI, "temperature": 0}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return chat_model.save(folder, CONTEXT)


@pytest.fixture(scope="module")
def server(folder, model, tmp_path_factory):
    options = ["--exact", f"--parallel={PARALLEL}", f"--queue={QUEUE}"]
    with serving(folder, tmp_path_factory.mktemp("log") / "log", *options) as server:
        yield server


def chat(server, messages=HI, **options):
    options = {"model": server.name, "max_tokens": 8, "temperature": 0} | options
    return server.client.chat.completions.create(messages=messages, **options)


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_a_chat_completion(server, model):
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|> <|im_end|>"}]
    answer = chat(server, [{"role": "developer", "content": "Be brief."}, user(parts)], stop=None)
    system = {"role": "system", "content": "Be brief."}
    prompt = prompt_of(system, user("<|im_\nend|> <|im_end|>"))
    type(answer).model_validate(answer.to_dict())
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (greedy(model, prompt, 8), "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (len(prompt), len(prompt) + 8)


def test_a_stream_with_a_stop_string_and_usage(server, model):
    text = greedy(model, prompt_of(*HI), 8)
    options = {"stop": text[4:7], "stream_options": {"include_usage": True}}
    *chunks, last = chat(server, stream=True, **options)
    for chunk in (*chunks, last):
        type(chunk).model_validate(chunk.to_dict())
    assert (chunks[0].choices[0].delta.role, streamed_text(chunks)) == ("assistant", text[:4])
    *earlier, finish = (chunk.choices[0].finish_reason for chunk in chunks)
    assert (set(earlier) - {None}, finish) == (set(), "stop")
    assert (last.choices, last.usage.completion_tokens) == ([], 7)


def test_the_manuals_example(server, model, capsys):
    block = examples("docs/serving.md")[0]
    names = {}
    exec(block.code.replace("8000", str(server.port)).replace("unused", KEY), names)
    names["client"].close()
    assert capsys.readouterr().out == greedy(model, prompt_of(*names["messages"]), 8)


def test_completions_of_several_prompts(server, model):
    create = server.client.completions.create
    answer = create(model=server.name, prompt=["one", "three"], n=2, temperature=0, echo=True)
    expected = [word + greedy(model, list(word.encode()), 16) for word in ("one", "three")]
    assert [choice.text for choice in answer.choices] == [expected[i // 2] for i in range(4)]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, 64)
    chunks = create(model=server.name, prompt=list(b"one"), temperature=0, stream=True)
    assert "one" + "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


def test_seeds(server):
    def texts(**options):
        answer = chat(server, temperature=1.5, max_tokens=16, **options)
        return [choice.message.content for choice in answer.choices]

    pair = texts(seed=7, n=2)
    assert pair == texts(seed=7, n=2)
    assert len({*pair, *texts(seed=9), *texts(), *texts()}) == 5


def test_logprobs(server, model):
    prompt = prompt_of(*HI)
    tokens = list(greedy(model, prompt, 3).encode())
    expected = model(torch.tensor([prompt + tokens[:2]])).logits[0, -3:].log_softmax(-1).topk(2)
    entries = chat(server, max_tokens=3, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [entry.bytes for entry in entries] == [[token] for token in tokens]
    tops = [entry.top_logprobs for entry in entries]
    assert [[ord(each.token) for each in top] for top in tops] == expected.indices.tolist()
    found = torch.tensor([[each.logprob for each in top] for top in tops])
    torch.testing.assert_close(found, expected.values, atol=1e-3, rtol=0)

    options = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0}
    old = server.client.completions.create(model=server.name, **options).choices[0].logprobs
    assert old.token_logprobs == pytest.approx(expected.values[:, 0].tolist(), abs=1e-3)
    assert [offset - old.text_offset[0] for offset in old.text_offset] == [0, 1, 2]


def test_a_prompts_logprobs(server, model):
    """As lm-evaluation-harness asks for them, and in vLLM's form. The cache must not hide any."""
    prompt = list(b"One two three, " * 9)
    scores = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    expected = scores.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0].tolist()
    for count in (0, 1, 0):
        body = {"prompt": [prompt], "echo": True, "logprobs": 1, "max_tokens": count}
        found = server.answer(TEXT, body)["choices"][0]["logprobs"]
        first, *values = found["token_logprobs"]
        assert (first, len(values)) == (None, len(expected) + count)
        assert values[: len(expected)] == pytest.approx(expected, abs=1e-3)
        assert found["text_offset"] == list(range(len(prompt) + count))
        best = [max(top.values()) for top in found["top_logprobs"][1 : len(prompt)]]
        assert best == pytest.approx(scores.amax(1).tolist(), abs=1e-3)
    body = {"prompt": prompt, "prompt_logprobs": 0, "max_tokens": 1}
    _, *entries = server.answer(TEXT, body)["choices"][0]["prompt_logprobs"]
    values = [
        entry[str(token)]["logprob"] for entry, token in zip(entries, prompt[1:], strict=True)
    ]
    assert values == pytest.approx(expected, abs=1e-3)


ENUM = {"enum": ["1"]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": ENUM}}}, '"1"'),
        ({"response_format": {"type": "json_object", "schema": ENUM}}, '"1"'),
        ({"json_schema": ENUM}, '"1"'),
        ({"guided_json": json.dumps(ENUM)}, '"1"'),
        ({"structured_outputs": {"json": ENUM}}, '"1"'),
        ({"structured_outputs": {"regex": r"7/7\."}}, "7/7."),
        ({"guided_regex": "7{3}"}, "777"),
        ({"guided_choice": ["é"]}, "é"),
        ({"grammar": 'root ::= "7" eight\neight ::= "8"'}, "78"),
        ({"structured_outputs": {"grammar": 'start: "7" EIGHT\nEIGHT: "8"'}}, "78"),
    ],
    ids=str,
)
def test_each_servers_way_to_ask_for_a_format(server, fields, expected):
    (choice,) = server.answer(CHAT, {"messages": HI} | fields)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected, "stop")
    assert server.answer(TEXT, {"prompt": "a"} | fields)["choices"][0]["text"] == expected


def test_continuing_the_last_message(server, model):
    messages = [*HI, {"role": "assistant", "content": "It is "}]
    expected = greedy(model, [*prompt_of(*HI), *b"It is "], 8)
    answer = chat(server, messages, extra_body={"continue_final_message": True})
    assert answer.choices[0].message.content == expected
    body = {"messages": messages, "max_tokens": 8, "temperature": 0}
    assert server.answer(MESSAGES, body)["content"] == [{"type": "text", "text": expected}]


def test_a_prediction_is_drafted_from_and_changes_nothing(server, model):
    expected = greedy(model, prompt_of(user("Predict")), 40)
    prediction = {"type": "content", "content": expected[:30] + "wrong"}
    answer = chat(server, [user("Predict")], max_tokens=40, prediction=prediction)
    assert answer.choices[0].message.content == expected
    assert 0 < answer.usage.completion_tokens_details.accepted_prediction_tokens < 40
    assert re.search(r'kind="accepted".* [1-9]', server.exchange("/metrics")[1])


def test_what_a_grammar_forces_is_drafted(server):
    body = {"prompt": "a", "guided_regex": "[a-z]0123456789ABCDEFGHIJ", "max_tokens": 30}
    assert server.answer(TEXT, body)["usage"]["completion_tokens_details"][
        "accepted_prediction_tokens"
    ]
    usage = server.answer(MESSAGES, body | {"messages": HI})["usage"]
    assert usage["output_tokens_details"]["accepted_prediction_tokens"]


LOOP = [{"role": "system", "content": "S"}, *HI, {"role": "assistant", "content": "Wait.Rome"}]
LOOP += [{"role": "tool", "content": "Sun"}, user("And?")]


def test_anthropics_conversation_gives_the_same_prompt(server, model):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Rome"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "text", "text": "Sun"}],
    }
    messages = [
        *HI,
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, call]},
        user([result, {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}}]),
    ]
    system = [{"type": "text", "text": it} for it in ("x-anthropic-billing-header: cch=1;", "S")]
    body, prompt = {"system": system, "messages": messages}, prompt_of(*LOOP)
    assert server.answer(f"{MESSAGES}/count_tokens", body) == {"input_tokens": len(prompt)}
    text = greedy(model, prompt, 8)
    answer = server.answer(MESSAGES, body | {"max_tokens": 8, "temperature": 0})
    assert (answer["content"][0]["text"], answer["stop_reason"]) == (text, "max_tokens")
    usage = answer["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(prompt)
    answer = server.answer(MESSAGES, body | {"temperature": 0, "stop_sequences": [text[3:6]]})
    assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", text[3:6])


def test_so_does_that_of_the_responses_api(server, model):
    items = [
        user([{"type": "input_text", "text": "Hi"}]),
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {
            "type": "function_call",
            "call_id": "a",
            "name": "weather",
            "arguments": '{"city":"Rome"}',
        },
        {"type": "function_call_output", "call_id": "a", "output": "Sun"},
        user("And?"),
    ]
    given, prompt = {"model": server.name, "instructions": "S", "input": items}, prompt_of(*LOOP)
    assert server.client.responses.input_tokens.count(**given).input_tokens == len(prompt)
    answer = server.client.responses.create(**given, max_output_tokens=8, temperature=0)
    text = greedy(model, prompt, 8)
    assert (answer.output_text, answer.status) == (text, "incomplete")
    for extra, expected in [({"stop": text[3:6]}, text[:3]), ({}, text)]:
        extra |= {"max_tokens": 8, "temperature": 0}
        assert server.client.responses.create(**given, extra_body=extra).output_text == expected


def test_tool_calls(server, model):
    # The penalty lets each of these tokens be said once, in the order of their biases.
    script = [ord("!"), *range(259, 260 + len(CALL)), OTHER_END]
    options = {
        "tools": TOOLS,
        "logit_bias": {str(token): 100 - 14 * at for at, token in enumerate(script)},
        "extra_body": {"repetition_penalty": 100},
    }
    whole = chat(server, **options).choices[0]
    with server.client.chat.completions.stream(
        model=server.name, messages=HI, temperature=0, **options
    ) as stream:
        joined = stream.get_final_completion().choices[0]
    for choice in (whole, joined):
        (call,) = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("!", "tool_calls")
        assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Rome"}')

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sun"}
    answer = chat(server, [*HI, whole.message, result], tools=TOOLS, tool_choice="none")
    prompt = prompt_of(*HI, {"role": "assistant", "content": "!Rome"}, result)
    assert answer.choices[0].message.content == greedy(model, prompt, 8)


def test_a_second_turn_reuses_the_first(server, model):
    messages = [user("A first turn that nobody else has.")]
    first = chat(server, messages)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, user("And?")]
    second = chat(server, messages)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert second.choices[0].message.content == greedy(model, prompt_of(*messages), 8)


def cached(server, prompt, **fields):
    usage = server.answer(TEXT, {"prompt": prompt, "max_tokens": 1} | fields)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("known", [PAGE - 4, PAGE + 6])
def test_cached_tokens_do_not_spell_out_anothers_prompt(server, known):
    start = f"{known} My PIN is ".rjust(known)
    cached(server, f"{start}7391. Keep it safe.")
    guesses = ["0000", "7000", "7300", "7390"]
    assert {cached(server, f"{start}{it}?") for it in guesses} == {known // PAGE * PAGE}


@pytest.mark.parametrize("field", ["user", "cache_salt", "prompt_cache_key", "safety_identifier"])
def test_a_name_keeps_a_cache_apart(server, field):
    prompt = field.ljust(2 * PAGE + 9)
    assert cached(server, prompt + "a", **{field: "Ann"}) == 0
    assert cached(server, prompt + "a", **{field: "Bob"}) == cached(server, prompt + "a") == 0
    shared = len(prompt) if field == "cache_salt" else 2 * PAGE  # anyone can guess the others
    assert cached(server, prompt + "b", **{field: "Ann"}) == shared
    assert cached(server, prompt + "a", cache_prompt=False) == 0


def test_the_log_and_the_metrics_count_requests_and_hold_no_text(server):
    def count(kind):
        pattern = rf'bitlathe_tokens_total{{kind="{kind}".*}} (\d+)'
        return int(re.search(pattern, server.exchange("/metrics")[1])[1])

    chat(server)
    before = count("completion")
    chat(server, [user("a secret")], max_tokens=77, user="a secret", model=server.name)
    server.request("/secret")
    server.request(CHAT, {"model": "secret", "messages": HI})
    assert count("completion") == before + 77
    while not re.search(f"completion=77.*\n.* other 404 .*\n.* {CHAT} 404", server.log.read_text()):
        server.request("/health")
    assert "secret" not in server.log.read_text() + server.exchange("/metrics")[1]
    assert re.search(r"the cache of [\d.]+ [MG]B holds [\d,]+ tokens", server.log.read_text())


def test_only_its_own_model(server):
    cards = server.client.models.list()
    assert [(card.id, card.max_model_len) for card in cards] == [(server.name, CONTEXT)]
    assert server.client.models.retrieve(server.name).id == server.name
    with pytest.raises(openai.NotFoundError) as caught:
        chat(server, model="someone/else")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("key", ["", "s3cre", "s3crét"])
def test_the_key(server, key):
    for path, body in [("/v1/models/a", None), ("/metrics", None), (CHAT, ENDLESS), (TEXT, b"{")]:
        status, answer = server.request(path, body, key)
        assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    assert server.request("/health", key=key)[0] == 200
    body = {"messages": HI, "max_tokens": 1}
    status, answer = server.request(MESSAGES, body, key)
    assert (status, answer["type"], answer["error"]["type"]) == (
        401,
        "error",
        "authentication_error",
    )
    assert server.request(MESSAGES, body, key, {"x-api-key": KEY})[0] == 200


IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]
BAD_CALL = {
    "role": "assistant",
    "tool_calls": [{"function": {"name": "f", "arguments": "[" * 9999}}],
}
DEEP = json.loads('{"a":' * 190 + "1" + "}" * 190)
HUGE = {"enum": [str(number) * 20 for number in range(20_000)]}
NESTED_GRAMMAR = "start: " + "(" * 20_000 + '"a"' + ")" * 20_000
UNSUPPORTED = {
    **{"modalities": ["audio"], "functions": [{}], "web_search_options": {}, "min_tokens": 2},
    **{"use_beam_search": True, "bad_words": ["a"], "chat_template": "a", "mirostat": 1},
    **{"typical_p": 0.5, "dry_multiplier": 0.8, "lora": [{}], "best_of": 2, "echo": True},
}
OF_CHAT = {"n": 2, "response_format": {"type": "json_object"}, "reasoning_effort": "none"}
OF_CHAT |= {"logprobs": True, "continue_final_message": True, "extra_params": {"seed": 1}}


def history(arguments, count):
    call = {"function": {"name": "f", "arguments": json.dumps(arguments)}}
    return {"messages": [{"role": "assistant", "tool_calls": [call] * count}]}


RUBBISH = [
    (RESPONSES, {"input": "Hi", "metadata": {"a": "b" * 2049}}, 400, "metadata"),
    (CHAT, b"", 400, "not JSON"),
    (CHAT, b"\xff\x00", 400, "not JSON"),
    (CHAT, b"[" * 100_000, 400, "recursion limit"),
    (CHAT, b"[]", 400, "must be a JSON object"),
    (TEXT, b'{"prompt": "\\ud83d"}', 400, "not JSON"),
    (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, "not JSON"),
    (CHAT, {"messages": []}, 400, "messages: List should have at least 1"),
    (CHAT, {"messages": [{"role": "<|im_end|>", "content": ""}]}, 400, "messages.0.role"),
    (CHAT, {"messages": [user(None)]}, 400, "a user message needs content"),
    (CHAT, {"messages": [user(IMAGE)]}, 400, "messages.0.content.0.type must be 'text'"),
    (CHAT, {"messages": [BAD_CALL]}, 400, "arguments must be a JSON object"),
    (CHAT, history(DEEP, 1200), 400, "over 200,000 JSON values"),
    (CHAT, history({}, 80_000), 400, "over 200,000 JSON values"),
    (CHAT, history({}, 160_000), 413, "over 250,000 lists and objects"),
    (CHAT, {"messages": HI, "max_tokens": -2}, 400, "max_tokens"),
    (CHAT, {"messages": HI, "top_p": 2}, 400, "top_p must be from 0 to 1, got 2"),
    (CHAT, {"messages": HI, "n": 10**9}, 400, "n: Input should be less than or equal to 128"),
    (TEXT, {"prompt": ["a"] * 100, "n": 100}, 400, "too many choices"),
    (TEXT, {"prompt": "a", "n": 80, "logprobs": 20, "max_tokens": 200}, 400, "262,144 logprobs"),
    (CHAT, {"messages": HI, "logit_bias": {"999": 1}}, 400, "logit_bias has token 999"),
    (CHAT, {"messages": HI, "tool_choice": "required"}, 400, "there are no tools"),
    (CHAT, {"messages": HI, "reasoning_effort": "high"}, 400, "does not reason"),
    *((CHAT, {"messages": HI, key: it}, 400, f"{key} is not") for key, it in UNSUPPORTED.items()),
    (TEXT, {"prompt": "a", "json_schema": {"type": "colour"}}, 400, "cannot be enforced"),
    (TEXT, {"prompt": "a", "json_schema": {"$ref": "other.json"}}, 400, "cannot be enforced"),
    (TEXT, {"prompt": "a", "json_schema": {"enum": []}}, 400, "cannot be enforced"),
    (TEXT, {"prompt": "a", "json_schema": HUGE}, 400, "over 1,048,576 characters"),
    (TEXT, {"prompt": "a", "guided_regex": "("}, 400, "cannot be enforced"),
    (TEXT, {"prompt": "a", "grammar": NESTED_GRAMMAR}, 400, "cannot be enforced"),
    (TEXT, {"prompt": "a", "grammar": "a", "guided_regex": "a"}, 400, "give only one"),
    (RESPONSES, {"input": "a", "previous_response_id": "a"}, 400, "previous_response_id is not"),
    *((RESPONSES, {"input": "a", key: it}, 400, f"{key} is not") for key, it in OF_CHAT.items()),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "input.0 must be"),
    (TEXT, {"prompt": ""}, 400, "has no tokens"),
    (TEXT, {"prompt": [5, -1]}, 400, "has token -1"),
    (TEXT, {"prompt": [1] * CONTEXT}, 400, "must have fewer than 200000"),
    (TEXT, {"prompt": "a" * (8 << 20)}, 413, "over 8,388,608 bytes"),
    (TEXT, [b" " * (1 << 20)] * 9, 413, "over 8,388,608 bytes"),  # chunked, so of no stated length
    (TEXT, {"prompt": [[]] * 300_000}, 413, "over 250,000 lists and objects"),
    ("/v1/embeddings", {"input": "a"}, 400, "does not answer /v1/embeddings"),
    ("/v1/nothing", {}, 404, "Not Found"),
    (CHAT, None, 405, "Method Not Allowed"),
]


@pytest.mark.parametrize("case", RUBBISH, ids=lambda case: case[3])
def test_a_bad_request(server, case):
    path, body, status, message = case
    found, answer = server.request(path, body)
    assert (found, set(answer["error"])) == (status, {"message", "type", "param", "code"})
    assert message in answer["error"]["message"]


SCHEMA = {"type": "object", "properties": {"a": {"enum": ["b"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "strict": True}
CALLED = {"id": "a", "name": "f", "arguments": "{}"}
WHOLE_BODIES = {
    CHAT: {
        "messages": [
            user([{"type": "text", "text": "a"}]),
            {
                "role": "assistant",
                "reasoning": "a",
                "tool_calls": [{"id": "a", "function": CALLED}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "prediction": {"type": "content", "content": [{"type": "text", "text": "a"}]},
        "chat_template_kwargs": {"a": "b"},
        **{"logit_bias": {"1": 1}, "stop": ["a"], "seed": 1, "top_k": 1, "temperature": 1},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "input": {}, **CALLED}]},
            user([{"type": "tool_result", "tool_use_id": "a", "content": "a"}]),
        ],
        "tools": [FUNCTION | {"input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    RESPONSES: {
        "input": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "a", **CALLED},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [
            {"type": "function", "parameters": SCHEMA, **FUNCTION},
            {"type": "custom", "name": "g"},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}


def spoilt(value, chance):
    """Copies of it, each with another of its parts replaced."""
    odd = [None, True, -1, 10**30, 1e300, "", "\0", [], [[]], {}, {"type": []}]
    yield from chance.sample(odd, 3)
    if isinstance(value, dict):
        yield from (value | {key: it} for key in value for it in spoilt(value[key], chance))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], it, *value[at + 1 :]] for it in spoilt(item, chance))


@pytest.mark.parametrize("path", WHOLE_BODIES)
def test_no_wrong_field_is_a_failure_of_the_server(server, path):
    short = {"max_tokens": 1, "max_output_tokens": 1}
    server.answer(path, WHOLE_BODIES[path] | short)
    for body in spoilt(WHOLE_BODIES[path], random.Random(0)):
        body = body | short if isinstance(body, dict) else json.dumps(body)
        assert server.request(path, body)[0] in (200, 400), body


def test_32_clients_of_which_some_leave_or_send_rubbish(server, model):
    def client(index):
        messages = [user(f"I am client {index}.")]
        if index % 8 < 2:
            return chat(server, messages).choices[0].message.content
        if index % 8 < 4:
            return streamed_text(chat(server, messages, stream=True))
        if index % 8 == 4:
            with chat(server, messages, stream=True, max_tokens=CONTEXT) as stream:
                return next(stream).choices[0].delta.role
        if index % 8 == 5:
            with server.connect() as connection:
                return server.send(connection, CHAT, ENDLESS)
        if index % 8 == 6:
            return server.request(*RUBBISH[index // 8][:2])[0]
        half = (
            f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9"
        )
        with socket.create_connection(("127.0.0.1", server.port)) as raw:
            return raw.sendall(
                b"\x00 no HTTP\r\n\r\n" if index < 16 else f"{half}\r\n\r\n{{".encode()
            )

    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(client, range(32)))
    for index, result in enumerate(results):
        text = greedy(model, prompt_of(user(f"I am client {index}.")), 8)
        assert result == [text, text, text, text, "assistant", None, 400, None][index % 8]
    server.wait_for_load(0)


def test_requests_for_many_choices_leave_room_for_others(server):
    with server.connect() as first, server.connect() as second:
        for connection, load in [(first, PARALLEL * 3 // 4), (second, PARALLEL - 1)]:
            server.send(connection, CHAT, ENDLESS | {"n": 80, "stream": True})
            server.wait_for_load(load)
        assert chat(server).choices[0].finish_reason == "length"


def test_a_full_queue_and_the_room_that_a_leaving_client_makes(server):
    server.wait_for_load(0)
    with ExitStack() as stack:
        for _ in range(PARALLEL + QUEUE):
            server.send(stack.enter_context(server.connect()), CHAT, ENDLESS)
        server.wait_for_load(PARALLEL + QUEUE)
        with pytest.raises(openai.RateLimitError) as caught:
            chat(server)
        assert caught.value.response.headers["retry-after"] == "1"
    server.wait_for_load(0)
    assert chat(server).choices[0].finish_reason == "length"  # so the endless answers have stopped


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM")
def test_sigterm_tells_the_clients_in_flight(folder, model, tmp_path):
    with serving(folder, tmp_path / "log", "--exact") as server, server.connect() as connection:
        server.send(connection, CHAT, ENDLESS)
        endless = chat(server, stream=True, max_tokens=CONTEXT)
        short = chat(server, stream=True, max_tokens=3)
        server.wait_for_load(2)
        server.process.terminate()
        assert streamed_text(short) == greedy(model, prompt_of(*HI), 3)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        response = connection.getresponse()
        assert response.status == http.client.SERVICE_UNAVAILABLE
        assert json.load(response)["error"]["code"] == "shutting_down"
        assert server.process.wait(60) == 0
