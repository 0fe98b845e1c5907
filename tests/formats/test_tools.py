"""Files that each format's own tool wrote, against what that tool makes of them."""

from contextlib import nullcontext

import gguf
import numpy
import peft
import pytest
import torch
from formats.helpers import FIXTURES, NAMES, TOKENS, error, logits, rewrite_gguf

import bitlathe

GGUFS = [name for name in NAMES if name.startswith("gguf")]
# No width holds their values, so they are rounded again, to 8 bits.
ROUNDED = [name for name in NAMES if name.endswith("fp8")]
COSTS = dict.fromkeys(ROUNDED, r"widened .* rounding changed each by up to 0\.[2-5]\d%")
COSTS["mlx-deepseek-v3"] = "kv_b_proj.weight, cannot stay packed"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(name, **options):
    with pytest.warns(UserWarning, match=COSTS[name]) if name in COSTS else nullcontext():
        return bitlathe.load(FIXTURES / name, dtype=torch.float32, exact=True, **options)


def expected(name):
    with numpy.load(FIXTURES / name / "expected.npz") as arrays:
        return {key: torch.tensor(array).float() for key, array in arrays.items()}


def is_one_llama_layer(name):
    """The gguf package's own table gives the names of these."""
    if name in ("gguf-nvfp4", "gguf-fp8", "gguf-q2"):  # it knows no factors, and not these types
        return False
    field = gguf.GGUFReader(min((FIXTURES / name).glob("*.gguf"))).fields["general.architecture"]
    return field.contents() in ("llama", "qwen2", "qwen3", "qwen3moe")


def quantized(model):
    return {name: p for name, p in model.named_parameters() if hasattr(p, "codes")}


@pytest.mark.parametrize("name", [name for name in NAMES if len(expected(name)) > 1])
def test_weights_are_the_tools_own(name):
    found, weights = quantized(load(name)), expected(name)
    del weights["logits"]
    assert {key for key in found if ".experts." not in key} == weights.keys()
    for key, rows in weights.items():
        values = found[key].dequantize()[::3]
        if name in ROUNDED:  # 256 steps over the 5 deviations of a group leave 0.57% of one
            assert error(values, rows) < 0.0057, key
            continue
        # Three roundings to float16: of the scale, of the offset and of the expected value.
        # compressed-tensors gives its NVFP4 values in bfloat16.
        unit = 2**-9 if name == "compressed-nvfp4" else 2**-11
        assert ((values - rows).abs() <= 4 * unit * rows.abs().amax(1, keepdim=True)).all(), key


@pytest.mark.parametrize("name", [name for name in GGUFS if is_one_llama_layer(name)])
def test_gguf_weights_are_those_of_the_gguf_package(name):
    model, tensors = load(name), {}
    for path in (FIXTURES / name).glob("*.gguf"):
        tensors |= {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 1).mapping
    names |= gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1).mapping

    def values(stored):
        tensor = tensors.pop(f"{stored}.weight")
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    for key, weight in quantized(model).items():
        found = weight.dequantize()
        if key.endswith("experts.gate_up_proj"):
            wanted = torch.cat([values("blk.0.ffn_gate_exps"), values("blk.0.ffn_up_exps")], 1)
        else:
            wanted = values(names[key.removesuffix(".weight")][1])
        if "qwen" not in name and key.endswith(("q_proj.weight", "k_proj.weight")):
            size = model.config.head_dim
            order = [row // 2 + row % 2 * size // 2 for row in range(size)]
            found = found[[head + row for head in range(0, len(found), size) for row in order]]
        assert ((found - wanted).abs() <= 3 * 2**-11 * wanted.abs().amax(-1, keepdim=True)).all(), (
            key
        )
    assert {tensor.tensor_type.name for tensor in tensors.values()} == {"F32"}


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_the_tools_own(name, tmp_path):
    model = load(name)
    if name == "gguf-gpt-oss":  # we obey this key, and the llama.cpp that gave the logits did not
        assert model.config.rope_parameters["truncate"] is False
        without = {"gpt-oss.rope.scaling.yarn_truncate": None}
        path = rewrite_gguf(FIXTURES / name / "model.gguf", tmp_path / "model.gguf", without)
        model = bitlathe.load(path, dtype=torch.float32, exact=True)
    assert error(logits(model), expected(name)["logits"]) < (0.02 if name in ROUNDED else 0.005)


@pytest.mark.parametrize("name", ["bitsandbytes-nf4", "fp8", "modelopt-nvfp4", "mxfp4"])
def test_lora_trains(name):
    model = peft.get_peft_model(load(name), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(8):
        losses.append(loss := model(TOKENS, labels=TOKENS).loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("name", NAMES)
def test_saving_in_our_format_changes_nothing(name, tmp_path):
    model = load(name)
    bitlathe.save(model, tmp_path)
    again = bitlathe.load(tmp_path, exact=True)
    before, after = model.state_dict(), again.state_dict()
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key], after[key]) for key in before)
    assert torch.equal(logits(model), logits(again))


@pytest.mark.parametrize("name", ["gptq", "awq", "compressed-packed", "mlx", "gguf-llama"])
def test_a_model_stays_packed_and_generates_in_its_own_dtype(name, monkeypatch):
    model, exact = bitlathe.load(FIXTURES / name), logits(load(name))
    monkeypatch.delattr("bitlathe._weight.matrix.Matrix.dequantize")
    assert {p.dtype for p in model.parameters()} == {model.config.dtype}
    assert not model.training
    assert error(logits(model), exact) < 0.06
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2).shape == (1, 10)


def test_each_layer_keeps_its_own_width():
    def kinds(name):
        weights = quantized(load(name)).items()
        return {key.split(".")[-2]: (w.bits, w.group_size) for key, w in weights}

    usual = dict.fromkeys(["gate_proj", "up_proj"], (4, 32)) | {
        "q_proj": (2, 32),
        "k_proj": (3, 32),
    }
    assert kinds("gptq") == usual | {"v_proj": (4, 32), "o_proj": (8, 64), "down_proj": (4, 32)}
    assert kinds("mlx") == usual | {
        "o_proj": (5, 64),
        "down_proj": (6, 32),
        "embed_tokens": (8, 64),
    }


@pytest.mark.parametrize("name", ["mlx", "gguf-llama"])
def test_a_tied_head_is_held_once(name):
    model = load(name)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_quantize_packs_the_floats_that_a_tool_left_and_keeps_its_codes():
    model = load("gptq")
    before = {name: weight.codes for name, weight in quantized(model).items()}
    assert bitlathe.quantize(model).converted == {"model.embed_tokens": 6, "lm_head": 6}
    assert all(torch.equal(model.get_parameter(name).codes, before[name]) for name in before)


def test_loading_onto_meta():
    assert all(p.is_meta for p in load("gptq", device="meta").parameters())


@pytest.mark.parametrize("name", ["gguf-qwen3", "gptq"])
def test_loading_under_inference_mode(name):
    with torch.inference_mode():
        model = bitlathe.load(FIXTURES / name, dtype=torch.bfloat16)  # so that floats are cast
    embeddings = torch.randn(1, 2, model.config.hidden_size).bfloat16().requires_grad_()
    model(inputs_embeds=embeddings).logits.sum().backward()
    assert embeddings.grad.abs().sum() > 0
