"""The tokens that end an answer: a file names a few, and llama.cpp knows others by their text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_ALWAYS = {
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<|endoftext|>", "<|end_of_text|>", f"<{_BAR}end{_SPACE}of{_SPACE}sentence{_BAR}>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<turn|>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
}
_UNLESS_NAMED = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>", "<|plamo:file_separator|>"},
}
NAMED_ENDS = ("eos", "eot", "eom", *_UNLESS_NAMED)
"""Each may have a key `tokenizer.ggml.<name>_token_id`."""


def ends_by_text(tokens: Iterable[str], named: Mapping[str, int | None]) -> dict[str, int]:
    """With their ids. These are control tokens, whatever type the file gives them."""
    texts = _ALWAYS.union(*(texts for name, texts in _UNLESS_NAMED.items() if named[name] is None))
    ends = {token: index for index, token in enumerate(tokens) if token in texts}
    if ends.keys() & {"<|call|>", "<|calls|>"} and ends.keys() & {"<|return|>", "<|flush|>"}:
        ends.pop("<|end|>", None)  # there it ends the reasoning, and the answer follows
    if "<|tool_response>" in ends:
        ends.pop("</s>", None)  # there it is an HTML tag
    return ends
