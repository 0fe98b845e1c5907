"""A model that thinks, calls a tool and answers by a script, whatever the client's prompt is.

Its next token depends on the last one alone, and its template ends each prompt with a cue.
"""

from itertools import pairwise

import torch
import transformers as tf
from models.zoo import llama
from text.chat_model import byte_backend

import bitlathe

SCRIPTS = [
    ["<|chat|>", "<think>\nA greeting", ", so greet.\n</think>\n\n", "Hello", " there."],
    ["<|brief|>", "Hi", "!!"],
    [
        "<|tools|>",
        '<think>\nFor <tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}',
        "\n</tool_call>? No.\n</think>\n\n",
        '<tool_call>\n{"name": "weather", ',
        '"arguments": {"city": "Rome"}}\n</tool_call>',
    ],
    ["<|result|>", "<think>\nNow I know.\n</think>\n", "\nIt is", " sunny."],
]
THOUGHT, TEXT = "A greeting, so greet.", "Hello there."
DOUBT = 'For <tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>? No.'
TEMPLATE = """{# <tool_call> #}{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}<|turn|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|end|>{% endfor %}
{% if messages[-1].role == 'tool' %}<|result|>{% elif tools %}<|tools|>
{%- elif enable_thinking is false %}<|brief|>{% else %}<|chat|>{% endif %}"""
_CLOSERS = ['"', "}", "]", "<|end|>", "1"]
"""What it says, in this order, where a grammar forbids its script."""


def save(folder):
    backend = byte_backend()
    backend.add_special_tokens(["<|turn|>", "<|end|>", *(cue for cue, *_ in SCRIPTS)])
    backend.add_tokens(["Rome", *(words for _, *script in SCRIPTS for words in script)])
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE
    )
    token, size = tokenizer.convert_tokens_to_ids, len(tokenizer)
    model = llama(
        vocab_size=size,
        hidden_size=320,
        tie_word_embeddings=False,
        max_position_embeddings=100_000,
        eos_token_id=tokenizer.eos_token_id,
    )
    for name, weight in model.named_parameters():
        weight.data.fill_("norm" in name)
    model.model.embed_tokens.weight.data.copy_(torch.eye(size, 320))
    head = model.lm_head.weight.data
    for rank, closer in enumerate(_CLOSERS):
        head[token(closer)] = len(_CLOSERS) - rank
    head[token("Rome"), token('"')] = 9  # for a call whose tokens a grammar has chosen
    for script in SCRIPTS:
        for before, after in pairwise([*script, "<|end|>"]):
            head[token(after), token(before)] = 9
    bitlathe.quantize(model, bits=8)
    bitlathe.save(model, folder, tokenizer=tokenizer)
    return folder
