import json
import shutil

import gguf
import numpy
import pytest
import torch
import transformers
from formats.helpers import FIXTURES, assert_is, copy, error, logits, rewrite_gguf
from gguf import GGMLQuantizationType as Type

import bitlathe
from bitlathe import CheckpointError

LLAMA = FIXTURES / "gguf-llama" / "model.gguf"  # 8 heads and 2 KV heads of 8, and 256 wide
SMALL = FIXTURES / "gguf-llama3" / "model.gguf"
HALVES = {  # where each type's block has its float16 fields
    "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "IQ4_NL": [0],
    "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208],
    "Q1_0": [0], "TQ1_0": [52], "TQ2_0": [64], "MXFP4": [], "NVFP4": [], "IQ1_M": [],
    **{f"IQ{name}": [0] for name in ("1_S", "2_XXS", "2_XS", "2_S", "3_XXS", "3_S", "4_XS")},
}  # fmt: skip
MOST_BITS = {  # for each weight, once loaded
    "Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6, "Q8_0": 8.5, "Q1_0": 1.25, "Q2_K": 3.2,
    "Q3_K": 3.6, "Q4_K": 4.7, "Q5_K": 5.7, "Q6_K": 6.6, "TQ1_0": 2.1, "TQ2_0": 2.1, "MXFP4": 4.5,
    "NVFP4": 5, "IQ4_NL": 4.5, "IQ4_XS": 4.4, "IQ3_S": 4.4, "IQ3_XXS": 4.4, "IQ2_S": 3.6,
    "IQ2_XS": 3.6, "IQ2_XXS": 3.4, "IQ1_S": 2.8, "IQ1_M": 3.6,
}  # fmt: skip


def random_blocks(name, rows, scale=2.0**-10):
    """256 inputs in random bytes. A power of two for a scale keeps every factor exact."""
    values, size = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = numpy.random.default_rng(0).integers(
        256, size=(rows * 256 // values, size), dtype="u1"
    )
    for at in HALVES[name]:
        blocks[:, at : at + 2] = numpy.array([scale], "f2").view("u1")
    if name == "MXFP4":
        blocks[:, 0] = 90 + blocks[:, 0] % 64
    if name == "NVFP4":  # its scales have no sign
        blocks[:, :4] &= 127
    if name == "IQ1_M":  # its scale is in the top quarters of the last four words
        quarters = [int(numpy.float16(scale).view("u2")) >> shift & 15 for shift in (0, 4, 8, 12)]
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | numpy.array(quarters, "u1") << 4
    return blocks.reshape(rows, -1), Type[name]


def dequantize(blocks, kind):
    if kind == Type.Q1_0:  # which the gguf package lacks: a magnitude, and a bit for each sign
        parts = blocks.reshape(-1, 18)
        signs = numpy.unpackbits(parts[:, 2:], 1, bitorder="little") * 2.0 - 1
        return torch.tensor(parts[:, :2].copy().view("f2") * signs).float().view(len(blocks), -1)
    return torch.tensor(gguf.dequantize(blocks, kind))


@pytest.mark.filterwarnings("ignore:.*widened")
@pytest.mark.parametrize("name", HALVES)
def test_each_type_with_q_and_k_put_back_in_order(name, tmp_path, monkeypatch):
    monkeypatch.setattr("bitlathe._formats.gguf.values._CHUNK", 7 * 256)
    tensors = {
        f"blk.0.attn_{part}.weight": random_blocks(name, rows)
        for part, rows in (("q", 64), ("k", 16), ("v", 16))
    }
    model = bitlathe.load(rewrite_gguf(LLAMA, tmp_path / "model.gguf", tensors=tensors))
    for part in "qkv":
        stored = dequantize(*tensors[f"blk.0.attn_{part}.weight"])
        order = range(8) if part == "v" else (0, 2, 4, 6, 1, 3, 5, 7)
        rows = [head + row for head in range(0, len(stored), 8) for row in order]
        weight = model.get_parameter(f"model.layers.0.self_attn.{part}_proj.weight")
        assert 8 * weight.quantized.nbytes / weight.numel() <= MOST_BITS[name]
        assert torch.equal(weight.dequantize(), stored[rows])


@pytest.mark.parametrize("name", ["Q6_K", "Q8_0"])
def test_factors_that_overflow_float16_are_held_in_float32(name, tmp_path):
    blocks = random_blocks(name, 16, scale=1024)
    path = rewrite_gguf(LLAMA, tmp_path / "model.gguf", tensors={"blk.0.attn_v.weight": blocks})
    weight = bitlathe.load(path).model.layers[0].self_attn.v_proj.weight
    assert torch.equal(weight.dequantize(), torch.tensor(gguf.dequantize(*blocks)))


def test_a_type_that_is_widened_says_its_cost(tmp_path):
    blocks = random_blocks("IQ2_XXS", 320)
    path = rewrite_gguf(LLAMA, tmp_path / "model.gguf", tensors={"token_embd.weight": blocks})
    with pytest.warns(UserWarning, match=r"type IQ2_XXS.* 0\.03 MB instead of 0\.02 MB") as caught:
        model = bitlathe.load(path)
    assert caught[0].filename == __file__
    assert torch.equal(model.lm_head.weight.dequantize(), torch.tensor(gguf.dequantize(*blocks)))


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16])
def test_a_file_of_floats(kind, tmp_path):
    matrices = [tensor for tensor in gguf.GGUFReader(SMALL).tensors if len(tensor.shape) == 2]
    floats = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in matrices}
    tensors = {name: (gguf.quantize(values, kind), kind) for name, values in floats.items()}
    model = bitlathe.load(rewrite_gguf(SMALL, tmp_path / "model.gguf", tensors=tensors))
    assert model.dtype == {Type.F16: torch.float16, Type.BF16: torch.bfloat16}.get(
        kind, torch.float
    )
    assert error(logits(model), logits(bitlathe.load(SMALL, exact=True))) < 0.03


def test_llama_3s_frequencies_come_back_as_its_config():
    model = bitlathe.load(SMALL)
    assert model.config.rope_parameters == {
        "rope_type": "llama3",
        "rope_theta": 10000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def test_mistral3_is_a_llama_under_other_keys(tmp_path):
    fields = gguf.GGUFReader(SMALL).fields
    own = {key: field.contents() for key, field in fields.items() if key.startswith("llama.")}
    changes = {key.replace("llama", "mistral3"): value for key, value in own.items()}
    changes |= dict.fromkeys(own) | {"general.architecture": "mistral3"}
    assert_is("gguf-llama3", rewrite_gguf(SMALL, tmp_path / "model.gguf", changes))
    changes["mistral3.attention.temperature_scale"] = 0.1  # transformers has it only with YaRN
    with pytest.raises(CheckpointError, match="temperature_scale"):
        bitlathe.load(rewrite_gguf(SMALL, tmp_path / "warm.gguf", changes))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba'.* llama"),
        ({"llama.embedding_length": 128}, {}, "has shape"),
        ({"llama.attention.head_count_kv": 4}, {}, r"attn_k.weight has shape \[32, 64\]"),
        ({"llama.block_count": 2}, {}, "lacks the tensor model.layers.1"),
        ({"llama.block_count": 2**30}, {}, "num_hidden_layers 1073741824"),
        ({"llama.context_length": None}, {}, "llama.context_length None"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count 8"),
        ({"llama.rope.scaling.type": "novel"}, {}, "'novel'"),
        ({"prism.hadamard.version": 1}, {}, "hadamard.version 1.* no rotation"),
        ({}, {"blk.0.ffn_up.scale": (numpy.ones(4, "f4"), None)}, "scale must hold 1 numbers"),
        ({}, {"blk.0.ffn_up.weight": None}, "lacks the tensor model.layers.0.mlp.up_proj"),
        ({}, {"blk.0.extra.weight": (numpy.ones(4, "f4"), None)}, "no place for blk.0.extra"),
        ({}, {"output_norm.weight": (numpy.ones(64, "i4"), None)}, "output_norm.* type I32"),
        ({}, {"rope_freqs.weight": (numpy.zeros(8, "f4"), None)}, "rope_freqs"),
    ],
)
def test_what_cannot_be_run_is_refused(metadata, tensors, message, tmp_path):
    with pytest.raises(CheckpointError, match=f"model.gguf.*{message}"):
        bitlathe.load(rewrite_gguf(SMALL, tmp_path / "model.gguf", metadata, tensors))


def raw(path, name):
    tensor = next(each for each in gguf.GGUFReader(path).tensors if each.name == f"blk.0.{name}")
    return tensor.data, tensor.tensor_type


@pytest.mark.parametrize("name", ["gguf-llama3", "gguf-qwen2"])
def test_fused_queries_keys_and_values(name, tmp_path):
    path, tensors = FIXTURES / name / "model.gguf", {}
    for kind in ("weight", "bias") if name == "gguf-qwen2" else ("weight",):
        parts = [raw(path, f"attn_{part}.{kind}") for part in "qkv"]
        tensors |= {f"blk.0.attn_{part}.{kind}": None for part in "qkv"}
        tensors[f"blk.0.attn_qkv.{kind}"] = numpy.concatenate([p[0] for p in parts]), parts[0][1]
    assert_is(name, rewrite_gguf(path, tmp_path / "model.gguf", tensors=tensors))


def test_layers_that_only_draft_later_tokens_are_left_out(tmp_path):
    changes = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    tensors = {"blk.2.nextn.enorm.weight": (numpy.ones(32, "f4"), None)}
    path = FIXTURES / "gguf-qwen3.5" / "model.gguf"
    assert_is("gguf-qwen3.5", rewrite_gguf(path, tmp_path / "model.gguf", changes, tensors))


def test_each_expert_has_its_own_factor(tmp_path):
    path, factors = FIXTURES / "gguf-mixtral" / "model.gguf", numpy.array([2, 0.5, 8], "f4")
    tensors = {"blk.0.ffn_down_exps.scale": (factors, None)}
    model = bitlathe.load(rewrite_gguf(path, tmp_path / "model.gguf", tensors=tensors))
    expected = dequantize(*raw(path, "ffn_down_exps.weight")) * torch.tensor(factors)[:, None, None]
    assert torch.equal(model.model.layers[0].mlp.experts.down_proj.dequantize(), expected)


def test_a_forks_type_under_the_number_of_q2_0(tmp_path):
    data, name = bytearray(SMALL.read_bytes()), b"blk.0.attn_q.weight"
    data[data.index(name) + len(name) + 4 + 2 * 8] = 42  # its blocks stay those of Q8_0
    (tmp_path / "fork.gguf").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"size of llama\.cpp's Q2_0.* a fork's own type"):
        bitlathe.load(tmp_path / "fork.gguf")


def test_a_missing_bias_is_zero(tmp_path):
    path, name = FIXTURES / "gguf-short-rope" / "model.gguf", "blk.0.attn_output.bias"
    without = rewrite_gguf(path, tmp_path / "a.gguf", tensors={name: None})
    zeros = rewrite_gguf(path, tmp_path / "b.gguf", tensors={name: (numpy.zeros(64, "f4"), None)})
    assert torch.equal(logits(bitlathe.load(without)), logits(bitlathe.load(zeros)))


@pytest.mark.parametrize(("kind", "fate"), [(Type.Q5_1, "widened"), (Type.F16, "floats")])
def test_experts_whose_gate_and_up_differ_in_type(kind, fate, tmp_path):
    path = FIXTURES / "gguf-mixtral" / "model.gguf"  # in Q8_0
    up = gguf.quantize(gguf.dequantize(*raw(path, "ffn_up_exps.weight")), kind), kind
    mixed = rewrite_gguf(path, tmp_path / "model.gguf", tensors={"blk.0.ffn_up_exps.weight": up})
    with pytest.warns(UserWarning, match=f"gate_up_proj, .*{fate} .*MB instead of"):
        weight = bitlathe.load(mixed).model.layers[0].mlp.experts.gate_up_proj
    halves = dequantize(*raw(path, "ffn_gate_exps.weight")), dequantize(*up)
    assert torch.equal(weight.dequantize(), torch.cat(halves, 1))


def test_a_file_beside_its_float_models_fp8_config(tmp_path):
    folder = copy("gguf-qwen3", tmp_path)
    shutil.copy(FIXTURES / "fp8" / "config.json", folder)
    assert_is("gguf-qwen3", folder)


def test_a_split_model_by_any_part_and_with_one_astray(tmp_path):
    folder = copy("gguf-mistral-split", tmp_path)
    first, second = sorted(folder.glob("*.gguf"))
    assert_is("gguf-mistral-split", second)
    second.rename(tmp_path / "alone.gguf")
    with pytest.raises(CheckpointError, match=f"{second.name} is missing"):
        bitlathe.load(first)
    with pytest.raises(CheckpointError, match="part 2 of 2"):
        bitlathe.load(tmp_path / "alone.gguf")


def saved_tokenizer(path, folder):
    bitlathe.save(bitlathe.load(path), folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_sentencepiece_tokens_are_llama_cpps_and_the_template_is_kept(tmp_path):
    tokenizer = saved_tokenizer(LLAMA, tmp_path)
    for text, tokens in json.loads((LLAMA.parent / "tokens.json").read_text()).items():
        assert tokenizer.encode(text) == tokens, text
        if "<s>" not in text:
            assert tokenizer.decode(tokens, skip_special_tokens=True) == text
    chat = [{"role": "user", "content": "fox"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<s>[user] fox"


def byte_level(pre):
    tokens = [
        "<|begin|>",
        "<|stop|>",
        "<|eot_id|>",
        "<think>",
        *"1234abĠ",
        "12",
        "123",
        "ab",
        "Ġab",
    ]
    values = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [3, 3, 3, 4] + [1] * (len(tokens) - 4),
        "merges": ["1 2", "12 3", "a b"],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "padding_token_id": -1,
    }
    values |= dict.fromkeys(["scores", "add_bos_token", "unknown_token_id"])
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("llama-bpe", "<|begin|> 4 12 3 Ġab <think> <|eot_id|>"),
        ("qwen2", "4 1 2 3 Ġ ab <think> <|eot_id|>"),
        ("smollm", "4 1 2 3 Ġ ab <think> <|eot_id|>"),
        ("gpt-2", "4 123 Ġ ab <think> <|eot_id|>"),
    ],
)
def test_byte_level_tokenizers_split_as_their_families_do(pre, pieces, tmp_path):
    path = rewrite_gguf(SMALL, tmp_path / "model.gguf", byte_level(pre))
    tokenizer = saved_tokenizer(path, tmp_path / "out")
    tokens = tokenizer.encode("4123 ab<think><|eot_id|>")
    assert tokenizer.convert_ids_to_tokens(tokens) == pieces.split()
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "4123 ab<think>"
    assert len(tokenizer) == 15
    assert bitlathe.load(tmp_path / "out").generation_config.eos_token_id == [1, 2]
