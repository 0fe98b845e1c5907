"""ollama's published files. Each is a file of llama.cpp's, changed as ollama's converter has it."""

import re

import gguf
import numpy
import pytest
import torch
from formats.helpers import FIXTURES, assert_is, error, logits, rewrite_gguf
from formats.makers.common import rope
from formats.tiny_models import KINDS, byte_level_tokenizer, float_model

import bitlathe
from bitlathe._formats.gguf.tokenizer import read_tokenizer

TOWER = {
    name: (numpy.ones((4, 4), "f4"), None) for name in ("v.blk.0.attn_q.weight", "mm.0.weight")
}


def blob(source, folder, keys=None, names=None, tensors=None):
    """`names` has patterns and their replacements."""
    moved = {}
    for tensor in gguf.GGUFReader(source).tensors:
        for pattern, replacement in (names or {}).items():
            if (name := re.sub(pattern, replacement, tensor.name)) != tensor.name:
                moved |= {tensor.name: None, name: (tensor.data, tensor.tensor_type)}
    return rewrite_gguf(source, folder / "sha256-0123", keys, moved | (tensors or {}))


def keys_of(path, prefix):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if key.startswith(prefix)}


@pytest.mark.parametrize(("context", "has_tower"), [(32_768, False), (131_072, True)])
def test_gemma_3(context, has_tower, tmp_path):
    """The larger ones take images, and their files omit that their frequencies are stretched."""
    full = rope("linear", factor=8.0) if has_tower else rope("default")
    ropes = [rope("default")["rope_parameters"], full["rope_parameters"] | {"rope_theta": 1e6}]
    changes = {"rope_parameters": dict(zip(KINDS, ropes, strict=True)), "rope_scaling": None}
    changes |= {"layer_types": None, "num_hidden_layers": 6, "max_position_embeddings": context}
    model, source = float_model("gemma3_text", **changes), tmp_path / "m.gguf"
    bitlathe.save(model, source, format="gguf", tokenizer=byte_level_tokenizer())
    keys = dict.fromkeys(keys_of(source, "gemma3.rope.")) | {"tokenizer.chat_template": None}
    keys["gemma3.attention.layer_norm_rms_epsilon"] = None
    if not has_tower:
        keys |= {"gemma3.rope.global.freq_base": 1e6, "gemma3.rope.local.freq_base": 1e4}
    path = blob(source, tmp_path, keys, tensors=TOWER if has_tower else {})
    again = bitlathe.load(path)
    assert again.config.rope_parameters["full_attention"]["rope_theta"] == 1e6
    assert error(logits(again), logits(model)) < 1e-5
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    text = read_tokenizer(path).apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True
    )
    assert text == "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"


def test_gpt_oss(tmp_path):
    source = FIXTURES / "gguf-gpt-oss" / "model.gguf"
    own = keys_of(source, "gpt-oss.")
    keys = dict.fromkeys(own) | {key.replace("gpt-oss", "gptoss"): it for key, it in own.items()}
    keys |= {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None}
    names = {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_": "ffn_"}
    assert_is("gguf-gpt-oss", blob(source, tmp_path, keys, names))


def test_ministral_3(tmp_path):
    source = FIXTURES / "gguf-ministral3" / "model.gguf"
    betas = {
        "mistral3.rope.scaling.yarn_beta_fast": 32.0,
        "mistral3.rope.scaling.yarn_beta_slow": 1.0,
    }
    own, keys = betas | keys_of(source, "mistral3."), {}
    for ours, theirs in {
        "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
        "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
        "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
        "attention.temperature_scale": "rope.scaling_beta",
    }.items():
        keys |= {f"mistral3.{ours}": None, f"mistral3.{theirs}": own[f"mistral3.{ours}"]}
    assert_is("gguf-ministral3", blob(source, tmp_path, keys, tensors=TOWER))


@pytest.mark.parametrize(
    ("name", "keys", "names"),
    [
        ("gguf-lfm2", {"lfm2.feed_forward_length": 12288}, {"token_embd_norm": "output_norm"}),
        ("gguf-qwen3.5", {}, {r"ssm_dt\.bias": "ssm_dt"}),
        ("gguf-gemma4-experts", {}, {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}),
        ("gguf-qwen3-vl", {}, {}),
    ],
)
def test_other_names_and_a_tower_in_the_same_file(name, keys, names, tmp_path):
    assert_is(name, blob(FIXTURES / name / "model.gguf", tmp_path, keys, names, TOWER))


def test_every_end_token_is_kept(tmp_path):
    keys = {"tokenizer.ggml.eos_token_ids": [2, 9]}
    model = bitlathe.load(blob(FIXTURES / "gguf-llama" / "model.gguf", tmp_path, keys))
    assert torch.tensor(model.generation_config.eos_token_id).tolist() == [2, 9]
