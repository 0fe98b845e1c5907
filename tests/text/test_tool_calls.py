import json

import pytest
from text.chat_model import make_tokenizer, prompt_of, user

from bitlathe._chat.tool_calls import make_reader

SCHEMA = {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
ARGUMENTS = '{"zip": "10", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
EXPECTED = ("weather", {"zip": "10", "days": 2})
TAGGED = "<parameter=zip>\n10\n</parameter>\n<parameter=days>\n2\n</parameter>"
KEYED = "<arg_key>zip</arg_key><arg_value>10</arg_value>\n"
KEYED += "<arg_key>days</arg_key>\n<arg_value>2</arg_value>"
PYTHON = "weather(zip='10', days=2)"


def read(text, tokenizer=None):
    reader = make_reader(tokenizer or make_tokenizer(), TOOLS, prompt_of(user("Hi")))
    streamed = "".join(map(reader.add, text))
    rest, calls = reader.finish()
    return streamed, rest, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    ("text", "before", "count"),
    [
        (
            f"Wait. <tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
            "Wait. ",
            2,
        ),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        (f"<tool_call>\n<function=weather>\n{TAGGED}\n</function>\n</tool_call>", "", 1),
        (f"[TOOL_CALLS] [{CALL}]", "", 1),
        (f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}" * 2, "", 2),
        (f"<|python_tag|>{CALL}; {CALL}", "", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}", "", 1),
        (f"Wait.<function=weather>{ARGUMENTS}</function>", "Wait.", 1),
        (f"<tool_call>weather\n{KEYED}\n</tool_call>" * 2, "", 2),
        ('<|tool_call>call:weather{days:2,zip:<|"|>10<|"|>}<tool_call|>' * 2, "", 2),
        (f"<|tool_call_start|>[{PYTHON}, {PYTHON}]<|tool_call_end|>", "", 2),
        (f"[{PYTHON}]", "", 1),
        (f"[Note] <tool_call>{CALL}", "[Note] ", 1),
        (f"So. to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}", "So.", 1),
    ],
)
def test_each_familys_calls(text, before, count):
    assert read(text) == (before, "", [EXPECTED] * count)


@pytest.mark.parametrize(
    "text",
    [
        "1 < 2, and <tool",
        '{"answer": 42}',
        f"<tool_call>{CALL[:-3]}",
        f"<tool_call>{CALL.replace('weather', 'other')}",
        '<tool_call>{"name": "weather", "arguments": [1]}',
        '<tool_call>{"name": "weather", "arguments": {"days": NaN}}',
        "<tool_call>[1, 2]",
        "<tool_call>" + "[" * 5000,
        '<tool_call>{"name": "weather", "arguments": {"zip": "\\ud83d"}}',
        "<tool_call><function=weather>zip is 10</function>",
        "[1] A footnote.",
        " [1",
        "[weather('10')]",
        "[weather(zip=input())]",
        "[weather(**{})]",
        "[weather(days={1})]",
        "[weather(), 1, weather()]",
        f"[weather(days={'-' * 9000}1)]",
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_stays_text(text):
    streamed, rest, calls = read(text)
    assert (streamed + rest, calls) == (text, [])


@pytest.mark.parametrize(
    "text",
    [
        '<|tool_call>call:weather{a:[true,{b-c:null}],d:<|"|>"{e:\n<|"|>,f:<|"|><|"|>}<tool_call|>',
        """[weather(a=[True, {"b-c": null}], d='"{e:\\n', f="")]""",
    ],
)
def test_nested_arguments(text):
    assert read(text)[2] == [("weather", {"a": [True, {"b-c": None}], "d": '"{e:\n', "f": ""})]


def test_a_tokenizers_own_response_template():
    tokenizer = make_tokenizer()
    calls = {"open": "<<", "close": ">>", "repeats": True, "content": "json"}
    tokenizer.response_template = {
        "start_anchor": "assistant\n",
        "fields": {"tool_calls": calls, "content": {"content": "text"}},
    }
    assert read(f"Wait.<<{CALL}>>", tokenizer) == ("Wait.", "", [EXPECTED])
    for rest in ("<", "<<{>> So.", f"<<{CALL[:-3]}", f"<<{CALL.replace('weather', 'other')}>>"):
        assert read(f"Wait.{rest}", tokenizer) == ("Wait.", rest, [])
