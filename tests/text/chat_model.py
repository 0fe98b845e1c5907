"""A small random chat model with a token for each byte, and transformers' answers from it."""

import torch
import transformers as tf
from models.zoo import llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import bitlathe

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<tool_call>"]
CALL = ['{"name":"weather", ', '"arguments": {"city": "Rome"}}', "</tool_call>"]
START, END, OTHER_END = 256, 257, 258
VOCABULARY = 256 + len(SPECIAL) + len(CALL)
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_backend():
    """A byte's token is its value."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {chr(byte): byte for byte in printable}
    letters |= {chr(256 + index): byte for index, byte in enumerate(others)}
    backend = Tokenizer(models.BPE(letters, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def make_tokenizer():
    backend = byte_backend()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(CALL)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def make_model(context=512):
    """It writes only lowercase letters, which depend on all of the prompt, and never ends."""
    torch.manual_seed(0)
    model = llama(
        vocab_size=VOCABULARY,
        tie_word_embeddings=False,
        initializer_range=0.2,
        max_position_embeddings=context,
        eos_token_id=OTHER_END,
        pad_token_id=None,
    )
    weight = model.lm_head.weight.data
    weight[: ord("a")] = weight[ord("z") + 1 :] = 0
    return model.eval()


def save(folder, context=512):
    """Returns the model that `--exact` runs from the folder, in plain floats."""
    model = make_model(context)
    bitlathe.quantize(model, bits=8, exact=True)
    bitlathe.save(model, folder)
    make_tokenizer().save_pretrained(folder)
    bitlathe.dequantize(model)
    return model


def user(text):
    return {"role": "user", "content": text}


def prompt_of(*messages):
    """The template's tokens, put together without it."""
    turns = ([START, *f"{m['role']}\n{m['content']}".encode(), END] for m in messages)
    return [*(token for turn in turns for token in turn), START, *b"assistant\n"]


def greedy_tokens(model, prompt, count, **options):
    tokens = torch.tensor([prompt])
    output = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options
    )
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def greedy(model, prompt, count, **options):
    return bytes(greedy_tokens(model, prompt, count, **options)).decode()
