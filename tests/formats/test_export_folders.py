"""Writing MLX and compressed-tensors. mlx-lm wrote the fixtures; tests/peers runs the tools."""

import json
import re
import warnings

import pytest
import torch
import transformers
from formats.helpers import FIXTURES, error, logits, words
from formats.makers.common import rope
from formats.tiny_models import DEEP_EYES, YARN, byte_level_tokenizer, float_model
from safetensors.torch import load_file

import bitlathe

CT = "compressed-tensors"


def quantized(name="llama", changes=None, **settings):
    model = float_model(name, **changes or {})
    bitlathe.quantize(model, exact=True, **settings)
    return model


def assert_comes_back(model, folder):
    again = bitlathe.load(folder, exact=True)
    state = dict(again.named_parameters())
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "quantized"):
            assert torch.equal(state[name].dequantize(), parameter.dequantize()), name
    assert error(logits(again), logits(model)) < 1e-5


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", ["mlx", "mlx-experts", "mlx-gpt-oss", "mlx-lfm2", "mlx-qwen3.5"])
def test_a_folder_of_mlx_lms_is_written_back(name, tmp_path):
    bitlathe.save(bitlathe.load(FIXTURES / name, dtype=torch.float32), tmp_path, format="mlx")
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path, FIXTURES / name))
    for key, tensor in theirs.items():
        layer = key.rpartition(".")[0]
        if not layer.endswith(("mlp.gate", "mlp.router")) or f"{layer}.scales" in ours:
            assert torch.equal(ours[key].double(), tensor.double()), key
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"bits": 7, "group_size": None}),
        ("mixtral", {"bits": 3, "format": "mlx"}),
        ("gemma3_text", {"format": "mlx"}),
        ("gemma4_text experts", {"format": "mlx"}),
        ("qwen2", {"format": "gguf", "gguf_type": "Q4_0"}),
    ],
)
def test_mlx_holds_the_weights_exactly(name, settings, tmp_path):
    model = quantized(name, **settings)
    bitlathe.save(model, tmp_path, format="mlx", max_shard_bytes=20_000)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    assert_comes_back(model, tmp_path)


def test_mlx_lm_finds_the_settings_under_its_own_names(tmp_path):
    model = quantized("llama", rope("linear", factor=2.0, rope_theta=500.0), format="mlx")
    bitlathe.save(model, tmp_path, format="mlx")
    config = config_of(tmp_path)
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (500.0, 2.0)
    assert config["quantization"]["lm_head"] == {"group_size": 64, "bits": 6, "mode": "affine"}
    assert "quantization_config" not in config
    assert load_file(tmp_path / "model.safetensors")["model.norm.weight"].dtype == torch.float16


@pytest.mark.parametrize(("name", "context"), [("gemma2", 3), ("phi3", 256)])
def test_the_context_ends_where_mlx_lm_would_differ(name, context, tmp_path):
    model = quantized(name, format="mlx")
    with pytest.warns(UserWarning, match="mlx-lm does not apply .* the context is declared"):
        bitlathe.save(model, tmp_path, format="mlx")
    assert 0.9 * context < config_of(tmp_path)["max_position_embeddings"] <= context
    again = bitlathe.load(tmp_path, exact=True)
    again.config.max_position_embeddings = max(context, 8)  # past a window, which we do apply
    assert error(logits(again), logits(model)) < 1e-5


def test_a_tower_stays_float_for_the_servers(tmp_path):
    eyes = DEEP_EYES | {"hidden_size": 64, "intermediate_size": 64}
    model = quantized("qwen3_vl", {"vision": eyes}, format=CT)
    bitlathe.save(model, tmp_path, format=CT)
    packed = [key for key in load_file(tmp_path / "model.safetensors") if "packed" in key]
    assert packed
    assert not [key for key in packed if "visual" in key]
    patterns = [it[3:] for it in config_of(tmp_path)["quantization_config"]["ignore"] if ":" in it]
    assert any(re.match(pattern, "visual.blocks.0.attn.qkv_proj") for pattern in patterns)
    assert_comes_back(model, tmp_path)


def test_a_shared_expert_has_the_scheme_of_the_others(tmp_path):
    bitlathe.save(quantized("qwen2_moe", format=CT), tmp_path, format=CT)
    tensors, mlp = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp"
    assert f"{mlp}.shared_expert.up_proj.weight_packed" in tensors
    assert not [key for key in tensors if key.startswith(mlp) and "zero_point" in key]
    assert tensors[f"{mlp}.shared_expert.up_proj.weight_scale"].shape[1] == 2
    assert tensors[f"{mlp}.experts.0.up_proj.weight_scale"].shape[1] == 2


def test_layers_that_the_servers_join_are_listed_by_that_name_too(tmp_path):
    settings = {"per_layer": {"*.0.self_attn": 8}, "skip": ["*.0.mlp"]}
    bitlathe.save(
        quantized("llama", {"num_hidden_layers": 3}, format=CT, **settings), tmp_path, format=CT
    )
    description = config_of(tmp_path)["quantization_config"]
    (wide,) = (it for it in description["config_groups"].values() if it["weights"]["num_bits"] == 8)
    assert "model.layers.0.self_attn.qkv_proj" in wide["targets"]
    assert "model.layers.0.mlp.gate_up_proj" in description["ignore"]


def test_compressed_tensors_has_the_layout_that_vllm_reads(tmp_path):
    settings = {"group_size": 32, "head_bits": 8, "skip": ["*.o_proj"]}
    model = quantized(format=CT, **settings)
    bitlathe.save(model, tmp_path, format=CT)
    assert_comes_back(model, tmp_path)
    tensors, layer = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.down_proj"
    scales = tensors[f"{layer}.weight_scale"].float()
    weight = model.get_submodule(layer).weight
    zeros = (-weight.offsets / scales).round()
    codes = weight.dequantize().unflatten(1, (-1, 32)) / scales[..., None] + zeros[..., None]
    assert torch.equal(tensors[f"{layer}.weight_packed"], words(codes.round().int().flatten(1), 4))
    assert torch.equal(tensors[f"{layer}.weight_zero_point"], words(zeros.int().T, 4).T)
    assert tensors[f"{layer}.weight_shape"].tolist() == [64, 96]
    description = config_of(tmp_path)["quantization_config"]
    groups = {
        tuple(group["targets"]): (group["weights"]["num_bits"], group["weights"]["symmetric"])
        for group in description["config_groups"].values()
    }
    assert groups == {("lm_head",): (8, True), ("Linear",): (4, False)}
    assert description["ignore"] == ["model.layers.0.self_attn.o_proj"]


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("mixtral", {"format": CT}, "block_sparse_moe.experts.2.w3.weight_packed"),
        ("qwen3_moe", {"format": CT, "bits": 8}, "mlp.experts.2.up_proj.weight_packed"),
        ("gpt_oss", {"format": CT}, "mlp.experts.gate_up_proj"),
        ("llama llama3", {"gguf_type": "Q8_0"}, "mlp.up_proj.weight_packed"),
    ],
)
def test_compressed_tensors_has_the_names_of_published_models(name, settings, key, tmp_path):
    model = quantized(name, **settings)
    bitlathe.save(model, tmp_path, format=CT)
    tensors = load_file(tmp_path / "model.safetensors")
    assert {f"model.layers.0.{key}", "model.embed_tokens.weight"} <= tensors.keys()
    assert_comes_back(model, tmp_path)
    groups = config_of(tmp_path)["quantization_config"]["config_groups"].values()
    patterns = [target for group in groups for target in group["targets"] if "experts" in target]
    assert [each[:3] for each in patterns] == ["re:"] * (".2." in key)


@pytest.mark.parametrize(
    ("format", "name", "changes", "settings", "message"),
    [
        ("mlx", "llama", {}, {"group_size": 16}, "groups of 32, 64 or 128.*format='mlx'"),
        ("mlx", "llama", {}, {"gguf_type": "IQ4_NL"}, "no table"),
        ("mlx", "llama", {}, {"group_size": 32, "scale_bits": 8}, "no two-level scales"),
        ("mlx", "llama", {"intermediate_size": 40}, {}, r"skip=\['model.layers.0.mlp.down_proj'"),
        ("mlx", "mixtral", rope("yarn", **YARN), {"format": "mlx"}, "rope_type='yarn'"),
        ("mlx", "qwen3_vl", {}, {}, "of the type qwen3_vl_text"),
        (CT, "llama", {}, {}, "a code times the scale.*format='compressed-tensors'"),
        (CT, "llama", {}, {"gguf_type": "Q5_0"}, "only with 4 bits, or with 8"),
        (CT, "llama", {}, {"gguf_type": "Q4_0", "per_layer": {"*.v_proj": 8}}, "share a scheme"),
        (CT, "gpt_oss", {}, {"gguf_type": "Q8_0"}, "no layout for a GptOssExperts"),
        ("onnx", "llama", {}, {}, "format must be 'gguf', 'mlx', 'compressed-tensors'"),
    ],
)
def test_what_cannot_be_exact_is_refused_first(format, name, changes, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bitlathe.save(quantized(name, changes, **settings), tmp_path / "new", format=format)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("format", ["gguf", "mlx", CT])
def test_a_plain_module_and_a_model_without_values_are_refused(format, tmp_path):
    with pytest.raises(ValueError, match="only for transformers' models, got a Linear"):
        bitlathe.save(torch.nn.Linear(32, 2), tmp_path / "new", format=format)
    with pytest.raises(ValueError, match="on the meta device"):
        bitlathe.save(float_model().to("meta"), tmp_path / "new", format=format)
    assert list(tmp_path.iterdir()) == []


def test_the_float_original_is_kept_and_our_exports_are_replaced(tmp_path):
    float_model().save_pretrained(tmp_path)
    byte_level_tokenizer().save_pretrained(tmp_path)
    original = (tmp_path / "model.safetensors").read_bytes()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    bitlathe.quantize(model, format=CT, exact=True)
    with pytest.warns(UserWarning, match="moved files that bitlathe did not write"):
        bitlathe.save(model, tmp_path, format="mlx", max_shard_bytes=20_000)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bitlathe.save(model, path=tmp_path, format=CT)
        bitlathe.save(bitlathe.load(tmp_path), tmp_path)
    assert_comes_back(model, tmp_path)
    assert "bitlathe_export" not in config_of(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert (tmp_path / "tokenizer.json").exists()
    (kept,) = tmp_path.glob("before-*/model.safetensors")
    assert kept.read_bytes() == original
