"""Each family's native step against the real llama.cpp, on the same file and a long text."""

import pytest
import torch
from formats.tiny_models import FAMILIES, byte_level_tokenizer, float_model
from peers.running import in_llama_cpp
from transformers import DynamicCache

import bitlathe

pytestmark = pytest.mark.filterwarnings("ignore:only the language model")

CHUNKS = [60, *[1] * 8, 70, *[1] * 2]
"""They cross two pages' edges, the first of them a token at a time."""
TOKENS = torch.randint(3, 300, (1, sum(CHUNKS)), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_every_tokens_logits_agree_past_the_window(name, tmp_path):
    changes = {"max_position_embeddings": 256} | FAMILIES[name]
    model = float_model(
        name, **changes | ({"sliding_window": 24} if changes.get("sliding_window") else {})
    )
    # llama.cpp's float32 copy would leave this layer quantized, and so round its inputs.
    skip = ["*.per_layer_model_projection"] * (name == "gemma4_text")
    bitlathe.quantize(model, group_size=32, head_bits=5, skip=skip)
    bitlathe.save(model, tmp_path / "m.gguf", format="gguf", tokenizer=byte_level_tokenizer())

    model = bitlathe.load(tmp_path / "m.gguf", exact=True)
    assert bitlathe.explain(model).backend == "cpu"
    cache = DynamicCache(config=model.config)
    parts = TOKENS.split(CHUNKS, dim=1)
    ours = torch.cat([model(part, past_key_values=cache).logits[0] for part in parts])
    theirs = in_llama_cpp(tmp_path / "m.gguf", TOKENS)
    assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() < 5e-3
