"""The table of families in docs/checkpoints.md. With UPDATE_DOCS=1, it is rewritten first."""

import os
import re

from docs.pages import ROOT

from bitlathe._chat.syntaxes import features_of
from bitlathe._families.registry import FAMILIES

PAGE, HEADING = ROOT / "docs" / "checkpoints.md", "| family | native step | GGUF | MLX | tools |"
CALL_MARKS = {
    "Llama": '"parameters": dictionary',
    "Mistral|Mixtral|Ministral 3": "[TOOL_CALLS]",
    r"Granite|Qwen2, .*|Qwen3(-.*)?": "<tool_call>",
    r"Qwen3\.5.*|Step 3\.5": "<tool_call><function=f><parameter=p>",
    "Gemma 4.*": "<|tool_call>call:",
    "gpt-oss": "<|channel|><|message|>",
    "LFM2.*": "<|tool_call_start|>",
}
"""How the templates of each family's recent models spell a call. The others' take no tools."""


def cells(family):
    marks = [text for names, text in CALL_MARKS.items() if re.fullmatch(names, family.name)]
    has_tools = features_of("{{ tools }}" + "".join(marks)).tools
    mlx = "no" if not family.mlx.is_readable else "reads" if family.mlx.steps is None else "yes"
    step, gguf = ("yes" if it else "no" for it in (family.step, family.gguf))
    return step, gguf, mlx, "own" if has_tools else "taught"


def test_the_table_is_what_the_code_declares():
    alike = {}
    for family in FAMILIES:
        alike.setdefault(cells(family), []).append(family.name)
    rows = "".join(f"| {', '.join(names)} | {' | '.join(row)} |\n" for row, names in alike.items())
    pattern = re.compile(rf"({re.escape(HEADING)}\n.*\n)((?:\|.*\n)*)")
    if os.environ.get("UPDATE_DOCS") == "1":
        text = pattern.sub(lambda found: found[1] + rows, PAGE.read_text("utf-8"))
        PAGE.write_text(text, "utf-8")
    assert pattern.search(PAGE.read_text("utf-8"))[2] == rows
