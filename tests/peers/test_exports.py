"""What `save` exports, run by the real llama.cpp, mlx-lm and compressed-tensors."""

import llama_cpp
import numpy
import pytest
import torch
import transformers
from formats.helpers import FIXTURES, TOKENS, error, logits, rewrite_gguf
from formats.makers.common import rope
from formats.tiny_models import (
    FACTORS,
    FAMILIES,
    IN_MLX,
    byte_level_tokenizer,
    float_model,
    sentencepiece_tokenizer,
)
from peers.running import in_llama_cpp
from tokenizers import pre_tokenizers

import bitlathe

pytestmark = pytest.mark.filterwarnings("ignore:only the language model")


def quantized(name, changes=None, **settings):
    model = float_model(name, **changes or {})
    bitlathe.quantize(model, exact=True, **settings)
    return model


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_runs_each_family(name, tmp_path):
    # llama.cpp's float32 copy would leave this layer quantized, and so round its inputs.
    skip = ["*.per_layer_model_projection"] * (name == "gemma4_text")
    model = quantized(name, group_size=32, head_bits=5, skip=skip)
    bitlathe.save(model, tmp_path / "m.gguf", format="gguf", tokenizer=byte_level_tokenizer())
    assert error(in_llama_cpp(tmp_path / "m.gguf", TOKENS), logits(model)) < 2e-3


TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS"]
TYPES += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_K_M"]


@pytest.mark.parametrize("kind", TYPES)
def test_llama_cpp_runs_each_type(kind, tmp_path):
    model = quantized("llama", {"hidden_size": 256}, format="gguf", gguf_type=kind)
    bitlathe.save(model, tmp_path / "m.gguf", format="gguf", tokenizer=byte_level_tokenizer())
    assert error(in_llama_cpp(tmp_path / "m.gguf", TOKENS), logits(model)) < 2e-3


def test_llama_cpp_runs_k_quants_where_it_reorders_a_layers_inputs(tmp_path):
    sizes = {"hidden_size": 256, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    model = quantized("qwen3_5_text", sizes, format="gguf", gguf_type="Q4_K_M")
    bitlathe.save(model, tmp_path / "m.gguf", format="gguf", tokenizer=byte_level_tokenizer())
    assert error(in_llama_cpp(tmp_path / "m.gguf", TOKENS), logits(model)) < 2e-3


TEXTS = ["The quick brown fox's", "12345 and  two\n\nlines", "é🦙"]


@pytest.mark.parametrize("kind", ["gpt-2", "digits", "sentencepiece"])
def test_llama_cpp_gives_the_tokenizers_tokens(kind, tmp_path):
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer = sentencepiece_tokenizer() if kind == "sentencepiece" else byte_level_tokenizer()
    if kind == "digits":
        backend = tokenizer.backend_tokenizer
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer[0]])
    bitlathe.save(float_model(), tmp_path / "m.gguf", format="gguf", tokenizer=tokenizer)
    theirs = llama_cpp.Llama(str(tmp_path / "m.gguf"), vocab_only=True, verbose=False)
    for text in [*TEXTS, "a</s>"]:
        assert theirs.tokenize(text.encode(), special=True) == tokenizer.encode(text)
    assert theirs.metadata.get("tokenizer.chat_template") == tokenizer.chat_template


def in_mlx(folder):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return torch.tensor(numpy.asarray(model(mx.array(TOKENS.tolist()))[0]))


WITHOUT_IGNORED_SETTINGS = {
    "gemma2": {"sliding_window": 128},
    "phi3": rope("longrope", **dict.fromkeys(FACTORS, FACTORS["short_factor"])),
}


@pytest.mark.parametrize("name", IN_MLX)
def test_mlx_lm_runs_each_family(name, tmp_path):
    model = quantized(name, WITHOUT_IGNORED_SETTINGS.get(name), group_size=32)
    bitlathe.save(model, tmp_path, format="mlx")
    assert error(in_mlx(tmp_path), logits(model)) < 1e-4


@pytest.mark.parametrize("bits", range(1, 9))
def test_mlx_lm_runs_each_width(bits, tmp_path):
    model = quantized("llama", {"intermediate_size": 256}, bits=bits, group_size=None)
    bitlathe.save(model, tmp_path, format="mlx", max_shard_bytes=20_000)
    assert error(in_mlx(tmp_path), logits(model)) < 1e-4


def test_mlx_lm_runs_mxfp4_experts(tmp_path):
    without = {"gpt-oss.rope.scaling.yarn_truncate": None}  # which we obey, and mlx-lm does not
    path = rewrite_gguf(FIXTURES / "gguf-gpt-oss" / "model.gguf", tmp_path / "m.gguf", without)
    model = bitlathe.load(path, exact=True)
    bitlathe.save(model, tmp_path / "mlx", format="mlx")
    assert '"mxfp4"' in (tmp_path / "mlx" / "config.json").read_text()
    assert error(in_mlx(tmp_path / "mlx"), logits(model)) < 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"head_bits": 8, "per_layer": {"*.down_proj": 8}, "skip": ["*.o_proj"]}),
        ("llama llama3", {"bits": 8, "group_size": None}),
        *((name, {"group_size": 32}) for name in ("mixtral", "qwen2_moe", "qwen3_5_moe_text")),
        *((name, {"group_size": 32}) for name in ("gemma3", "phi3", "gpt_oss", "qwen3_vl")),
    ],
)
def test_transformers_runs_compressed_tensors(name, settings, tmp_path):
    model = quantized(name, format="compressed-tensors", **settings)
    bitlathe.save(model, tmp_path, format="compressed-tensors")
    theirs, report = getattr(transformers, type(model).__name__).from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    assert error(logits(theirs), logits(model)) < 1e-4
