"""The client gets what the model meant: its thought, its text and its calls, in every syntax."""

from functools import cache

import jsonschema
import pytest
from text.chat_model import user
from text.dialects import ARGUMENTS, DIALECTS, JSON, OBJECT, PROPERTIES, STRING_OR_NULL, WEATHER
from text.speaking import Speaker, tool
from tokenizers import normalizers

from bitlathe._chat.grammars import Format
from bitlathe._chat.planning import Options
from bitlathe._chat.syntaxes import features_of

HI, CALL = [user("Hi")], ("weather", ARGUMENTS)
each_dialect = pytest.mark.parametrize("name", DIALECTS)
with_and_without_tokens = pytest.mark.parametrize("has_tokens", [True, False])


@cache
def speaker_of(name, has_tokens=True):
    return Speaker(DIALECTS[name].template, has_tokens)


def understand(name, said, tools=(WEATHER,), has_tokens=True, finish="stop", **asked):
    speaker = speaker_of(name, has_tokens)
    return speaker.understand(speaker.plan(HI, tools, **asked), said, finish)


@each_dialect
@with_and_without_tokens
@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["no tools", "tools"])
def test_a_thought_is_apart_from_the_text(name, has_tokens, tools):
    dialect = DIALECTS[name]
    said = dialect.thinking("1 < 2,\n\nso é.") + dialect.text.format("Yes: [1] < 2.")
    assert understand(name, said, tools, has_tokens) == ("1 < 2,\n\nso é.", "Yes: [1] < 2.", [])


@each_dialect
def test_a_thought_that_is_cut_off_is_no_answer(name):
    said = DIALECTS[name].thinking("So far\0").partition("\0")[0]
    assert understand(name, said, finish="length") == ("So far", "", [])


@each_dialect
@with_and_without_tokens
def test_a_call_that_was_only_considered_is_not_made(name, has_tokens):
    dialect = DIALECTS[name]
    draft = JSON if name == "gpt-oss" else dialect.call.replace("3.10", "all")
    said = dialect.thinking(f"Perhaps {draft}? No.") + dialect.call
    assert understand(name, said, has_tokens=has_tokens) == (f"Perhaps {draft}? No.", "", [CALL])


@pytest.mark.parametrize("name", [name for name in DIALECTS if DIALECTS[name].between is not None])
def test_text_and_then_several_calls(name):
    dialect = DIALECTS[name]
    said = dialect.thinking("Hm.") + "Wait.\n" + dialect.between.join([dialect.call] * 2)
    assert understand(name, said) == ("Hm.", "Wait.", [CALL, CALL])
    assert understand(name, said, parallel_tool_calls=False)[2] == [CALL]


@with_and_without_tokens
def test_a_mention_of_the_opener_does_not_lose_the_call(has_tokens):
    said = f"I will use <tool_call> and <tool_call>{{ now.\n{DIALECTS['qwen3'].call}"
    expected = "I will use <tool_call> and <tool_call>{ now."
    assert understand("qwen3", said, has_tokens=has_tokens) == ("", expected, [CALL])


def test_marks_that_are_only_spelt_are_text():
    """As when a model quotes a file."""
    call = DIALECTS["qwen3"].call
    said = ["<think>", b"a </think> b", "</think>", b"It says " + call.encode()]
    assert understand("qwen3", said) == ("a </think> b", f"It says {call}", [])


def test_a_thought_counts_only_at_the_start():
    assert understand("qwen3", "A <think>b</think> c") == ("", "A <think>b</think> c", [])


@pytest.mark.parametrize(
    ("name", "said", "count"),
    [
        ("qwen3", f"<tool_call>[{OBJECT}, {OBJECT}]</tool_call>", 2),
        ("qwen3", f"<tool_call>{OBJECT}", 1),
        ("qwen3", OBJECT, 1),
        ("llama", f"<|python_tag|>{OBJECT}; {OBJECT}", 2),
        ("llama", "[weather(zip='10', days=2, version='3.10')]", 1),
        ("mistral-nemo", f"[TOOL_CALLS] [{OBJECT}, {OBJECT}]", 2),
        ("gpt-oss", f" to=functions.weather<|channel|>commentary json<|message|>{JSON}", 1),
    ],
)
def test_other_ways_to_write_a_call(name, said, count):
    assert understand(name, said) == ("", "", [CALL] * count)


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (STRING_OR_NULL, "3.10", "3.10"),
        (STRING_OR_NULL, "7", "7"),
        (STRING_OR_NULL, "null", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"enum": ["3.9", "3.10"]}, "3.10", "3.10"),
        ({"enum": [1, 2]}, "2", 2),
        ({"const": "1"}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/text"}]}, "[1]", "[1]"),
        ({"allOf": [{"$ref": "#/$defs/text"}, {"minLength": 1}]}, "7", "7"),
        ({"type": "string", "anyOf": [{"format": "date"}, {"pattern": "^[0-9]+$"}]}, "7", "7"),
        ({"$ref": "#/$defs/a~1b%20c"}, "7", "7"),
        ({"$ref": "#/$defs/either/anyOf/0"}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "a", "a"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "string"}, "a </parameter> </arg_value> b", "a </parameter> </arg_value> b"),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3.5", 3.5),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
    ],
)
def test_the_schema_says_what_a_bare_value_is(schema, written, meant):
    offered = tool("f", {"x": schema})
    definitions = {"text": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    definitions |= {"a/b c": {"type": "string"}, "either": STRING_OR_NULL}
    offered["function"]["parameters"]["$defs"] = definitions
    tags = f"<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    keys = f"f<arg_key>x</arg_key><arg_value>{written}</arg_value>"
    for name, call in (("qwen3.5", tags), ("glm4.7", keys)):
        [(_, found)] = understand(name, f"</think><tool_call>{call}</tool_call>", [offered])[2]
        assert (found["x"], type(found["x"])) == (meant, type(meant))


DAYS, ZIP = ({"properties": {key: PROPERTIES[key]}} for key in ("days", "zip"))


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [DAYS, ZIP], "required": ["zip"]},
        {"oneOf": [{"$ref": "#/$defs/days"}, ZIP], "$defs": {"days": DAYS}},
        ZIP | {"additionalProperties": {"type": "integer"}},
    ],
)
def test_a_parameter_that_is_not_among_the_properties_has_its_type(schema):
    offered = {"type": "function", "function": {"name": "weather", "parameters": schema}}
    said = "</think><tool_call>weather<arg_key>days</arg_key><arg_value>2</arg_value>"
    said += "<arg_key>zip</arg_key><arg_value>10</arg_value></tool_call>"
    assert understand("glm4.7", said, [offered])[2] == [("weather", {"days": 2, "zip": "10"})]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("gemma4", '<|tool_call>call:get-docs{from:[true,{b-c:null}],d:<|"|>"{e:\n<|"|>}'),
        ("lfm2", """<|tool_call_start|>[get-docs(from=[True, {"b-c": null}], d='"{e:\\n')]"""),
    ],
)
def test_nested_arguments_and_names_that_are_not_pythons(name, said):
    offered = [{"type": "function", "function": {"name": it}} for it in ("get", "get-docs")]
    arguments = {"from": [True, {"b-c": None}], "d": '"{e:\n'}
    assert understand(name, said, offered)[2] == [("get-docs", arguments)]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("qwen3", "1 < 2, and <tool"),
        ("qwen3", '{"answer": 42}'),
        ("qwen3", '{"name": "weather", "age": 3}'),
        ("qwen3", f"<tool_call>{OBJECT[:-3]}"),
        ("qwen3", f"<tool_call>{OBJECT.replace('weather', 'other')}"),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": [1]}'),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}'),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": {"zip": "\\ud83d"}}'),
        ("qwen3", "<tool_call>[ 1, 2]"),
        ("qwen3", "<tool_call>[ " + "[" * 5000),
        ("seed", "<seed:tool_call><function=weather>zip is 10</function>"),
        ("llama", "[1] A footnote."),
        ("llama", " [1"),
        ("llama", "[weather('10')]"),
        ("llama", "[weather(zip=input())]"),
        ("llama", "[weather(**{})]"),
        ("llama", "[weather(days={1})]"),
        ("llama", "[weather(), 1, weather()]"),
        ("llama", f"[weather(days={'-' * 9000}1)]"),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_stays_text(name, said):
    assert understand(name, said) == ("", said, [])


def test_stop_strings_count_only_in_the_text():
    dialect, options = DIALECTS["qwen3"], Options(stop=["3.1"])
    said = dialect.thinking("3.1") + dialect.call
    assert understand("qwen3", said, options=options) == ("3.1", "", [CALL])
    said = dialect.thinking("3.1") + "It is 3.1."
    assert understand("qwen3", said, options=options) == ("3.1", "It is ", [])


def test_a_tokenizers_own_response_template():
    speaker = Speaker(DIALECTS["qwen3"]._replace(call="", thought="").template)
    calls = {"open": "<<", "close": ">>", "repeats": True, "content": "json"}
    speaker.tokenizer.response_template = {
        "start_anchor": "assistant\n",
        "fields": {"tool_calls": calls, "content": {"content": "text"}},
    }
    speaker.reload()
    plan = speaker.plan(HI, [WEATHER])
    assert speaker.understand(plan, f"Wait.<<{OBJECT}>>") == ("", "Wait.", [CALL])
    other = OBJECT.replace("weather", "other")
    for rest in ("<", "<<{>> So.", f"<<{OBJECT[:-3]}", f"<<{other}>>"):
        assert speaker.understand(plan, f"Wait.{rest}") == ("", f"Wait.{rest}", [])
    with pytest.raises(ValueError, match="no grammar for this model's tool calls"):
        speaker.plan(HI, [WEATHER], tool_choice="required")


def test_features():
    assert {features_of(dialect.template) for dialect in DIALECTS.values()} == {(True, True)}
    assert features_of("{% for m in messages %}{{ m.content }}{% endfor %}") == (False, False)


# Under a grammar.


@each_dialect
@with_and_without_tokens
def test_a_forced_call_is_written_as_the_model_would(name, has_tokens):
    speaker, dialect = speaker_of(name, has_tokens), DIALECTS[name]
    plan, thought = speaker.plan(HI, [WEATHER], tool_choice="required"), dialect.thinking("Hm {")
    assert speaker.may_say(plan, thought + dialect.call)
    assert speaker.understand(plan, thought + dialect.call) == ("Hm {", "", [CALL])
    assert not speaker.may_say(plan, thought + dialect.text.format("No."))
    assert not speaker.may_say(plan, thought + dialect.call.replace("2", "two"))
    if dialect.between is not None:
        assert speaker.may_say(plan, thought + (dialect.call + dialect.between) * 2)


def test_parameters_that_would_each_copy_a_large_definition_are_refused():
    offered = tool("f", {f"p{at}": {"$ref": "#/$defs/a"} for at in range(1000)})
    offered["function"]["parameters"]["$defs"] = {"a": {"enum": list(range(2000))}}
    with pytest.raises(ValueError, match="too many parameters for a grammar"):
        speaker_of("glm4.7").plan(HI, [offered], tool_choice="required")


def test_a_forced_call_may_have_an_id():
    speaker = speaker_of("mistral-nemo")
    plan = speaker.plan(HI, [WEATHER], tool_choice="required")
    said = f'[TOOL_CALLS][{OBJECT[:-1]}, "id": "abcdefgh1"}}]'
    assert speaker.may_say(plan, said)
    assert speaker.understand(plan, said) == ("", "", [CALL])


@pytest.mark.parametrize(
    ("schema", "meant", "wrong"),
    [
        ({"type": "string"}, "", None),
        ({"type": "string"}, 'it\'s "é",\n\\d)]', 1),
        ({"enum": ["C", "F"]}, "C", "K"),
        (STRING_OR_NULL, None, True),
        ({"type": "boolean"}, True, "a"),
    ],
)
def test_a_forced_call_may_have_pythons_values(schema, meant, wrong):
    speaker, call = speaker_of("lfm2"), "<|tool_call_start|>[f(x={!r})]<|tool_call_end|>".format
    plan = speaker.plan(HI, [tool("f", {"x": schema})], tool_choice="required")
    assert speaker.may_say(plan, call(meant))
    assert speaker.understand(plan, call(meant)) == ("", "", [("f", {"x": meant})])
    assert not speaker.may_say(plan, call(wrong))


NESTED = {"type": "array", "items": {"$ref": "#/$defs/pair"}, "maxItems": 2}
HARD = tool(
    "hard",
    {
        "text": {"type": "string"},
        "unit": {"enum": ["1", "C"]},
        "short": {"type": "string", "maxLength": 3},
        "maybe": STRING_OR_NULL,
        "pairs": NESTED,
        "count": {"type": "integer", "minimum": 3, "maximum": 9},
    },
    ["text", "unit", "pairs"],
    strict=True,
)
HARD["function"]["parameters"]["$defs"] = {
    "pair": {"properties": {"a": {"type": "boolean"}}, "additionalProperties": False}
    | {"type": "object", "required": ["a"]}
}


@each_dialect
def test_whatever_a_forced_tools_grammar_allows_is_a_valid_call(name):
    speaker = speaker_of(name)
    choice = {"type": "function", "function": {"name": "hard"}}
    plan = speaker.plan(HI, [WEATHER, HARD], tool_choice=choice)
    answers = list(filter(None, (speaker.babble(plan, seed) for seed in range(12))))
    assert len(answers) > 8
    for said in answers:
        _, text, calls = speaker.understand(plan, said)
        assert (text, [called for called, _ in calls]) == ("", ["hard"])
        jsonschema.validate(calls[0][1], HARD["function"]["parameters"])


@each_dialect
@with_and_without_tokens
def test_a_strict_tool_leaves_the_model_free_to_think_and_to_answer(name, has_tokens):
    speaker, dialect = speaker_of(name, has_tokens), DIALECTS[name]
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    plan, thought = speaker.plan(HI, [strict]), dialect.thinking("Hm.")
    if name != "gpt-oss":
        assert speaker.may_say(plan, "\n" + thought + dialect.call)
        assert speaker.may_say(plan, "No need.") == (not dialect.opening)
    if not has_tokens:
        assert speaker.may_say(plan, dialect.thinking(dialect.call[:20] + "? No.") + dialect.call)
    assert speaker.may_say(plan, thought + dialect.text.format("No need."))
    assert speaker.may_say(plan, thought + dialect.call)
    assert not speaker.may_say(plan, thought + dialect.call.replace("2", "two"))


@each_dialect
@with_and_without_tokens
def test_a_format_starts_after_the_thought(name, has_tokens):
    speaker, dialect = speaker_of(name, has_tokens), DIALECTS[name]
    options = Options(format=Format("json_schema", WEATHER["function"]["parameters"]))
    thought, text = dialect.thinking("No JSON here."), dialect.text.format(JSON)
    for tools in ([], [WEATHER]):
        plan = speaker.plan(HI, tools, options)
        assert speaker.may_say(plan, thought + text)
        assert speaker.understand(plan, thought + text) == ("No JSON here.", JSON, [])
        assert not speaker.may_say(plan, thought + dialect.text.format("Sure! " + JSON))
        assert speaker.may_say(plan, thought + dialect.call) == bool(tools)


@pytest.mark.parametrize("text", ["a<eos>b", "</think>", "<tool_call>", "e\u0301 \u212b"])
def test_a_text_that_a_format_forces_is_spelt_exactly(text):
    speaker = Speaker(DIALECTS["qwen3"].template)
    speaker.tokenizer.backend_tokenizer.normalizer = normalizers.NFC()  # as Qwen's has
    speaker.reload()
    options = Options(format=Format("choice", [f"({text})"]))
    plan = speaker.plan(HI, [], options)
    constraint = speaker.constraint(plan)
    constraint.accept(ord("("))
    assert constraint.forced()[:-1] == list(text.encode())
    assert speaker.may_say(plan, f"({text})".encode())


def test_a_bad_schemas_error_is_one_line_about_the_schema():
    with pytest.raises(ValueError, match=r"cannot be enforced: Invalid type: colour\Z"):
        speaker_of("qwen3").plan(HI, [], Options(format=Format("json_schema", {"type": "colour"})))


def test_json_may_be_indented_but_not_for_ever():
    speaker = speaker_of("qwen3")
    plan = speaker.plan(HI, [], Options(format=Format("json_schema", {"type": "object"})))
    assert speaker.may_say(plan, '{\n    "a": [\n\t\t1, 2]\n}')
    assert not any(speaker.may_say(plan, "{" + space * 30 + "}") for space in " \n")


def test_an_answer_in_json_may_begin_like_a_call():
    speaker, text = speaker_of("llama"), '{"name": "weather report", "x": 1}'
    plan = speaker.plan(HI, [WEATHER], Options(format=Format("json_schema", {"type": "object"})))
    assert speaker.may_say(plan, text)
    assert speaker.understand(plan, text) == ("", text, [])


def test_a_schema_that_cannot_be_enforced_fails_only_a_strict_tool():
    speaker, odd = speaker_of("qwen3"), {"x": {"type": "string", "pattern": "(?<=a)b"}}
    plan = speaker.plan(HI, [tool("f", odd)], tool_choice="required")
    assert speaker.may_say(plan, '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>')
    with pytest.raises(ValueError, match="cannot be enforced"):
        speaker.plan(HI, [tool("f", odd, strict=True)])
