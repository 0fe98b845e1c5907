"""Real models' chat templates, which trl ships. Each is its own oracle: what it writes for an
earlier answer is what its model says."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
from text.chat_model import user
from text.dialects import ARGUMENTS, WEATHER
from text.speaking import Speaker, calling

from bitlathe._chat.syntaxes import features_of

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
THINKERS = ["qwen3", "qwen3_5_think", "qwen3_6", "gemma4", "gptoss", "glm4moe", "glm4_7", "glm5"]
THINKERS += ["mistral_medium_3_5", "nemotron_3_nano", "lfm2_2_5"]
CALLERS = [
    *THINKERS,
    "qwen2_5",
    "qwen3_coder",
    "llama3_1",
    "llama3_2",
    "mistral_nemo",
]
ALL = [
    *CALLERS,
    "lfm2",
    "gemma3",
    "llama3",
    "phi4",
    "smollm2",
    "smollm3",
    "deepseek_r1_distill",
    "mistral",
]
END = re.compile(r"<eos>|<\|(im_end|eot_id|call|return)\|>|<turn\|>|<\|tool_response>")
HI, THINK = [user("Hi")], {"enable_thinking": True}


@cache
def speaker_of(name):
    return Speaker((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))


def words_of(speaker, message, tools=None):
    prompt = speaker.rendered(HI, tools, **THINK)
    whole = speaker.rendered([*HI, message], tools, add_generation_prompt=False, **THINK)
    assert whole.startswith(prompt)
    return END.split(whole.removeprefix(prompt))[0]


@pytest.mark.parametrize("name", ALL)
def test_the_prompt_is_the_templates_own(name):
    speaker = speaker_of(name)
    answer = {"role": "assistant", "content": "A", "reasoning_content": "R"}
    conversations = [(HI, None), ([*HI, answer, *HI], None)]
    if name in THINKERS and name != "gptoss":  # which refuses marks there
        marked = {"role": "assistant", "content": words_of(speaker, answer)}
        conversations.append(([*HI, marked, *HI], None))
    if name in CALLERS:
        result = {"role": "tool", "tool_call_id": "call00000", "content": "Sun"}
        call = calling(("weather", ARGUMENTS), reasoning_content="R")
        conversations.append(([*HI, call, result], [WEATHER]))
    for messages, tools in conversations:
        expected = speaker.tokens(speaker.rendered(messages, tools))
        assert speaker.plan(messages, tools or ()).prompt == expected


@pytest.mark.parametrize("name", ALL)
def test_nothing_of_an_agents_conversation_is_lost(name):
    def said(role, number, **others):
        return {"role": role, "content": f"word{number}", **others}

    messages = [
        *(said("system", 0), said("developer", 1), said("user", 2), said("user", 3)),
        calling(("weather", {"zip": "word4"}), ("weather", {"zip": "word5"})),
        *(said("tool", 6, tool_call_id="call00000"), said("tool", 7, tool_call_id="call00001")),
        *(said("assistant", 8), said("system", 9), said("user", "!")),
    ]
    bare = {"type": "function", "function": {"name": "word?"}}
    found = re.findall("word(.)", speaker_of(name).prompt(messages, [WEATHER, bare]))
    assert sorted(it for it in found if it in "0123456789!?") == sorted("0123456789!?")


@pytest.mark.parametrize("name", [it for it in THINKERS if it != "gemma4"])  # only before a call
def test_a_thought_is_read_back(name):
    speaker = speaker_of(name)
    said = words_of(speaker, {"role": "assistant", "content": "A", "reasoning_content": "R"})
    assert features_of(speaker.tokenizer.chat_template) == (True, True)
    assert speaker.understand(speaker.plan(HI, variables=THINK), said) == ("R", "A", [])


@pytest.mark.parametrize("name", CALLERS)
def test_a_call_is_read_back(name):
    speaker = speaker_of(name)
    said = words_of(speaker, calling(("weather", ARGUMENTS), reasoning_content="Hmm"), [WEATHER])
    expected = ("Hmm" * (name in THINKERS), "", [("weather", ARGUMENTS)])
    assert speaker.understand(speaker.plan(HI, [WEATHER], variables=THINK), said) == expected
    if name not in ("lfm2_2_5", "mistral_nemo"):  # a grammar has no single quotes, and no id
        forced = speaker.plan(HI, [WEATHER], variables=THINK, tool_choice="required")
        assert speaker.may_say(forced, said)


@pytest.mark.parametrize("name", ALL)
def test_any_model_can_be_forced_to_call(name):
    speaker = speaker_of(name)
    plan = speaker.plan(HI, [WEATHER], tool_choice="required", parallel_tool_calls=False)
    answers = list(filter(None, (speaker.babble(plan, seed) for seed in range(5))))
    assert answers
    for said in answers:
        _, text, [(called, arguments)] = speaker.understand(plan, said)
        assert (text, called) == ("", "weather")
        jsonschema.validate(arguments, WEATHER["function"]["parameters"])
