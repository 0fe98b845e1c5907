"""For each syntax, a small template, and a thought and a call as its models write them."""

from typing import NamedTuple

from text.speaking import tool

STRING_OR_NULL = {"anyOf": [{"type": "string"}, {"type": "null"}]}
PROPERTIES = {"days": {"type": "integer"}, "version": STRING_OR_NULL, "zip": {"type": "string"}}
WEATHER = tool("weather", PROPERTIES, ["zip"], description="Tells the weather.")
ARGUMENTS = {"days": 2, "version": "3.10", "zip": "10"}
JSON = '{"days": 2, "version": "3.10", "zip": "10"}'
OBJECT = f'{{"name": "weather", "arguments": {JSON}}}'


class Dialect(NamedTuple):
    call: str
    thought: str = "<think>\n{}\n</think>\n\n"
    opening: str = ""
    """What the prompt writes of the thought."""
    between: str | None = "\n"
    """None if an answer has one call at most."""
    text: str = "{}"
    hint: str = ""

    @property
    def template(self):
        """A comment shows the marks, as a real template's code would."""
        return (
            f"{{# {self.thought}{self.call}{self.hint} #}}"
            "{% if tools %}{{ tools | tojson }}{% endif %}"
            "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
            "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<eos>{% endfor %}"
            f"{{% if add_generation_prompt %}}<|turn|>assistant\n{self.opening}{{% endif %}}"
        )

    def thinking(self, text):
        return self.thought.format(text).removeprefix(self.opening)


def _each(form):
    return "".join(form.format(*pair) for pair in ARGUMENTS.items())


_TAGS = _each("<parameter={}>\n{}\n</parameter>\n")
_QUOTE = '<|"|>'
DIALECTS = {
    "qwen3": Dialect(f"<tool_call>\n{OBJECT}\n</tool_call>"),
    "qwen3.5": Dialect(
        f"<tool_call>\n<function=weather>\n{_TAGS}</function>\n</tool_call>", opening="<think>\n"
    ),
    "gemma4": Dialect(
        f"<|tool_call>call:weather{{days:2,version:{_QUOTE}3.10{_QUOTE},zip:{_QUOTE}10{_QUOTE}}}"
        "<tool_call|>",
        "<|channel>thought\n{}\n<channel|>",
        between="",
    ),
    "gpt-oss": Dialect(
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        between=None,
        text="<|channel|>final<|message|>{}",
    ),
    "ministral": Dialect(f"[TOOL_CALLS]weather[ARGS]{JSON}", "[THINK]{}[/THINK]", between=""),
    "mistral-small": Dialect(f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{JSON}", between=""),
    "mistral-nemo": Dialect(f"[TOOL_CALLS][{OBJECT}]", between=None),
    "llama": Dialect(
        OBJECT.replace("arguments", "parameters"),
        between=None,
        hint='<|python_tag|> "parameters": dictionary',
    ),
    "glm4.5": Dialect(
        "<tool_call>weather\n"
        + _each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>"
    ),
    "glm4.7": Dialect(
        f"<tool_call>weather{_each('<arg_key>{}</arg_key><arg_value>{}</arg_value>')}</tool_call>",
        "<think>{}</think>",
        opening="<think>",
        between="",
    ),
    "lfm2": Dialect(
        '<|tool_call_start|>[weather(days=2, version="3.10", zip="10")]<|tool_call_end|>',
        between=None,
    ),
    "functionary": Dialect(f"<function=weather>{JSON}</function>", between=""),
    "seed": Dialect(
        f"<seed:tool_call>\n<function=weather>\n{_TAGS}</function>\n</seed:tool_call>",
        "<seed:think>{}</seed:think>",
    ),
}
