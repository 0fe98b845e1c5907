"""Single layers that real checkpoints have tripped readers up with, against a plain look-up."""

import itertools
import re

import pytest
import torch
import transformers
from formats.helpers import FIXTURES, copy, error, json_in, load_layer, logits, tensors_in, words
from safetensors.torch import save_file

import bitlathe
from bitlathe import CheckpointError


class Layer:
    """Random codes and zero points, and scales with which every product is exact."""

    def __init__(self, bits=4, n=32, k=64, size=32, groups=None):
        self.bits, self.n, self.k, self.size = bits, n, k, size
        self.groups = torch.arange(k) // (size if size > 0 else k) if groups is None else groups
        count = int(self.groups.max()) + 1
        self.codes = torch.randint(2**bits, (n, k))
        self.zeros = torch.randint(2**bits, (n, count))
        self.scales = torch.randint(1, 8, (n, count)).half() / 256

    @property
    def values(self):
        return self.scales[:, self.groups].float() * (self.codes - self.zeros[:, self.groups])

    def gptq(self, version="gptq"):
        zeros = (self.zeros - int(version == "gptq")) % 2**self.bits
        config = {"quant_method": "gptq", "bits": self.bits, "group_size": self.size}
        return config | {"checkpoint_format": version}, {
            "qweight": words(self.codes, self.bits).T,
            "qzeros": words(zeros.T, self.bits),
            "scales": self.scales.T,
            "g_idx": self.groups.int(),
        }

    def awq(self):
        order = [start + i for start in range(0, self.n, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
        return {"quant_method": "awq", "bits": 4, "group_size": self.size}, {
            "qweight": words(self.codes[order].T, 4),
            "qzeros": words(self.zeros[order].T, 4),
            "scales": self.scales.T,
        }

    def compressed(self, padded=False):
        weights = {"num_bits": self.bits, "group_size": self.size, "symmetric": False}
        config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
        return config | {"config_groups": {"a": {"targets": ["Linear"], "weights": weights}}}, {
            "weight_packed": words(self.codes, self.bits, padded),
            "weight_zero_point": words(self.zeros.T, self.bits, padded).T,
            "weight_scale": self.scales,
            "weight_shape": torch.tensor([self.n, self.k]),
            "weight_g_idx": self.groups.int(),
        }

    def load(self, folder, config, tensors):
        return load_layer(folder, config, tensors, self.n, self.k)

    def check(self, folder, config, tensors):
        loaded = self.load(folder, config, tensors)
        assert torch.equal(loaded.weight.dequantize(), self.values)
        order = self.groups.argsort(stable=True)
        stream = words(self.codes[:, order], self.bits).view(torch.uint8)
        assert torch.equal(loaded.weight.codes, stream[:, : -(-self.k * self.bits // 8)])
        return loaded


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("k", "size"), [(64, 32), (96, 64), (64, -1), (64, 128)])
def test_both_versions_of_gptq_give_the_same_weights(bits, version, k, size, tmp_path):
    layer = Layer(bits, k=k, size=size)
    layer.check(tmp_path, *layer.gptq(version))


def test_gptq_zero_points_of_0_and_15_in_one_word(tmp_path):
    layer = Layer()
    layer.zeros[:8, 0] = torch.tensor([0, 15, 0, 0, 7, 15, 1, 0])
    config, tensors = layer.gptq()
    assert int(tensors["qzeros"][0, 0]) & 0xFFFFFFFF == 0xF0E6FFEF
    layer.check(tmp_path, config, tensors)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("writer", ["gptqmodel:0.9.0", ["optimum:2.0.0", "gptqmodel:7.1.0-dev"]])
def test_gptqmodel_subtracts_from_whole_words(bits, writer, tmp_path):
    layer = Layer(bits)
    layer.zeros[::5] = 0
    config, tensors = layer.gptq()
    if bits != 3 or isinstance(writer, str):
        tensors["qzeros"] = zeros = words(layer.zeros.T, bits)
        for word in range(zeros.shape[1]):
            first = [2, 1, 0][word % 3] if bits == 3 else 0
            zeros[:, word] = zeros[:, word].long() - sum(1 << at for at in range(first, 32, bits))
    layer.check(tmp_path, config | {"meta": {"quantizer": writer}}, tensors)


@pytest.mark.parametrize(("written", "label"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
def test_symmetric_gptq_under_the_wrong_version(written, label, tmp_path):
    layer = Layer()
    layer.zeros[:] = 8
    config, tensors = layer.gptq(written)
    with pytest.warns(UserWarning, match="symmetric and of version"):
        layer.check(tmp_path, config | {"sym": True, "checkpoint_format": label}, tensors)


@pytest.mark.parametrize("write", [Layer.gptq, Layer.compressed])
@pytest.mark.parametrize("bits", [3, 4])
def test_shuffled_groups_match_a_look_up_on_every_backend(write, bits, tmp_path):
    layer = Layer(bits, groups=torch.randperm(64) // 32)
    loaded, x = layer.check(tmp_path, *write(layer)), torch.randn(3, 64)
    ready = [backend.name for backend in bitlathe.backends() if backend.state == "ready"]
    assert {"cpu", "reference"} <= set(ready)
    for name in {"cpu", "reference", "arrayfire"} & set(ready):  # those that take CPU tensors
        with bitlathe.use(name):
            assert error(loaded(x), x @ layer.values.T) < 1e-5


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"groups": (torch.arange(64) % 3 == 0).long()}, "uneven size"), ({"size": 8}, "groups of 8")],
)
def test_groups_that_do_not_map_become_floats_with_a_warning(options, reason, tmp_path):
    layer = Layer(**options)
    with pytest.warns(UserWarning, match=f"{reason}.* 0.01 MB instead of 0.00 MB"):
        loaded = layer.load(tmp_path, *layer.gptq())
    assert torch.equal(loaded.weight, layer.values)


@pytest.mark.parametrize("value", [-1, 2])
def test_a_group_that_does_not_exist(value, tmp_path):
    layer = Layer()
    config, tensors = layer.gptq()
    tensors["g_idx"][5] = value
    with pytest.raises(CheckpointError, match=f"g_idx of 0 must be from 0 to 1, got {value}"):
        layer.load(tmp_path, config, tensors)


@pytest.mark.parametrize("k", [64, 37])
def test_awq_with_eight_zero_points_in_a_word(k, tmp_path):
    layer = Layer(k=k)
    layer.zeros[:8, 0] = torch.arange(8)
    config, tensors = layer.awq()
    assert tensors["qzeros"][0, 0] == 0x75316420
    layer.check(tmp_path, config, tensors)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("padded", [False, True])
def test_compressed_tensors_padded_and_dense(bits, padded, tmp_path):
    layer = Layer(bits, n=21, k=512, size=128)
    config, tensors = layer.compressed(padded)
    if bits == 3:
        assert tensors["weight_packed"].shape[1] == (52 if padded else 48)
    layer.check(tmp_path, config, tensors)


def test_compressed_tensors_whose_packing_cannot_be_told(tmp_path):
    layer = Layer(3, k=48, size=16)  # 5 words either way
    with pytest.raises(CheckpointError, match="cannot be told apart"):
        layer.load(tmp_path, *layer.compressed())


def test_compressed_tensors_targets_decide_between_groups_that_fit(tmp_path):
    layer = Layer(7)  # padded, it has the words of 8 bits
    config, tensors = layer.compressed(padded=True)
    groups = config["config_groups"]
    groups["b"] = {"targets": ["Linear"], "weights": groups["a"]["weights"] | {"num_bits": 8}}
    for target in ("0", r"re:\d"):
        groups["a"]["targets"] = [target]
        layer.check(tmp_path, config, tensors)
    groups["a"]["targets"] = ["re:("]
    with pytest.raises(CheckpointError, match="valid patterns"):
        layer.load(tmp_path, config, tensors)


def test_compressed_tensors_in_blocks_with_activation_scales(tmp_path):
    layer = Layer(8)
    layer.scales, layer.zeros = layer.scales[torch.arange(32) // 16], torch.full((32, 2), 128)
    config, _ = layer.compressed()
    config["config_groups"]["a"]["weights"] = {"strategy": "block", "block_structure": [16, 32]}
    tensors = {"weight": (layer.codes - 128).to(torch.int8), "weight_scale": layer.scales[::16]}
    layer.check(tmp_path, config, tensors | {"input_scale": torch.ones(1)})


def test_compressed_tensors_of_old_with_unpacked_zero_points(tmp_path):
    layer = Layer(k=60)
    config, tensors = layer.compressed()
    tensors["weight_zero_point"] = (layer.zeros - 8).to(torch.int8)
    tensors["weight_g_idx"].fill_(-1)
    tensors["weight_packed"][:, -1] |= -(2**16)  # spare bits
    layer.check(tmp_path, config, tensors)


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_scales_beyond_float16_are_not_rounded_away(factor, tmp_path):
    layer = Layer()
    layer.scales = layer.scales.float() * factor
    loaded = layer.load(tmp_path, *layer.gptq())
    assert error(loaded.weight.dequantize(), layer.values) < 1e-6


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"checkpoint_format": "gptq_v3"}, "checkpoint_format 'gptq_v3'"),
        ("gptq", {"format": "marlin"}, "'marlin'"),
        ("gptq", {"is_marlin_format": True}, "'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "rotation 'hadamard'"),
        ("gptq", {"bits": 5}, "bits 5"),
        ("gptq", {"dynamic": None}, r"qzeros .* the config's bits, \[4\]"),
        ("gptq", {"quant_method": "hqq"}, "'hqq'.* gptq, awq"),
        ("awq", {"version": "GEMV"}, "version 'GEMV'"),
        ("awq", {"group_size": 128}, r"scales .* group sizes, \[128\]"),
        ("auto-round", {"data_type": "mx_fp"}, "'mx_fp'"),
        ("compressed-packed", {"format": "marlin-24"}, "'marlin-24'"),
        ("compressed-packed", {"config_groups": {"a": {"weights": {"type": "posit"}}}}, "'posit'"),
        ("compressed-packed", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (
            "compressed-packed",
            {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
            "a transform at 'input'",
        ),
        ("mlx", {"mode": "mxfp6"}, "mode 'mxfp6'"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        ("mlx", {"model.layers.0.mlp.up_proj": {"mode": "nvfp4"}}, "up_proj.scales is BF16"),
        ("mlx", {"model.layers.0.mlp.down_proj": None}, "down_proj.weight .* config's 4 bits"),
    ],
)
def test_settings_that_cannot_be_read_are_refused_by_name(name, changes, message, tmp_path):
    folder = copy(name, tmp_path)
    with json_in(folder / "config.json") as config:
        config["quantization" if name == "mlx" else "quantization_config"] |= changes
    with pytest.raises(CheckpointError, match=message):
        bitlathe.load(folder)


def write_gptq_model(folder, config, saved, is_quantized, conv1d=False):
    """Puts random layers in a float model's files, and returns that model with their values."""
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(saved)
    folder.mkdir()
    packed = {}
    with tensors_in(saved) as floats:
        for name, tensor in floats.items():
            if not is_quantized(name):
                packed[name] = tensor
                continue
            n, k = tensor.shape[::-1] if conv1d else tensor.shape
            layer = Layer(n=n, k=k, size=16, groups=torch.arange(k) * 7 % k // 16)
            settings, parts = layer.gptq()
            packed |= {name.replace("weight", key): t.contiguous() for key, t in parts.items()}
            floats[name] = layer.values.T if conv1d else layer.values
    save_file(packed, folder / "model.safetensors")
    (folder / "config.json").write_bytes((saved / "config.json").read_bytes())
    with json_in(folder / "config.json") as content:
        content["quantization_config"] = settings
    return transformers.AutoModelForCausalLM.from_pretrained(saved)


def test_gptq_experts_are_fused_in_their_order(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8, "vocab_size": 64}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, num_local_experts=11)
    folder = tmp_path / "gptq"
    floats = write_gptq_model(folder, config, tmp_path / "floats", lambda n: ".experts." in n)
    model = bitlathe.load(folder, exact=True)
    ours, theirs = (m.model.layers[0].mlp.experts.gate_up_proj for m in (model, floats))
    assert ours.bits == 4
    assert torch.equal(ours.dequantize(), theirs)
    assert error(logits(model), logits(floats)) < 1e-4
    with tensors_in(folder) as tensors:
        for name in [name for name in tensors if ".experts.4." in name]:
            del tensors[name]
    with pytest.raises(CheckpointError, match="lacks expert 4"):
        bitlathe.load(folder)
    with json_in(folder / "config.json") as settings:
        settings["num_local_experts"] = 0
    with pytest.raises(CheckpointError, match="has shape"):
        bitlathe.load(folder)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("Gemma4ForCausalLM", "{index}.{part}_proj"),
        ("Qwen3VLMoeForConditionalGeneration", "{index}.{part}_proj"),
        ("Llama4ForCausalLM", "{index}.{part}_proj"),
        ("GptOssForCausalLM", "{index}.{part}_proj"),
        ("GptOssForCausalLM", "{part}_projs.{index}"),
    ],
)
def test_gptq_experts_that_a_tool_took_apart_are_joined(name, pattern, tmp_path):
    """The tools put linear layers in the place of a fused module, and save those."""
    model = with_experts(name)
    state = model.state_dict()
    for key in [key for key in state if re.search(r"experts\.(gate_up|down)_proj$", key)]:
        module, part = key.removesuffix("_proj").rsplit(".", 1)
        fused, biases = state.pop(key), state.pop(f"{key}_bias", None)
        fused = fused.mT if name.startswith(("Llama4", "GptOss")) else fused
        pieces = {part: slice(None)}
        if part == "gate_up" and "projs" not in pattern:
            half = fused.shape[1] // 2
            pieces = {"gate": slice(half), "up": slice(half, None)}
            if name.startswith("GptOss"):
                pieces = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        for index, (piece, rows) in itertools.product(range(len(fused)), pieces.items()):
            layer, stem = (
                Layer(4, *fused[index, rows].shape),
                pattern.format(index=index, part=piece),
            )
            fused[index, rows] = layer.values
            settings, parts = layer.gptq()
            parts |= {} if biases is None else {"bias": biases[index, rows].normal_()}
            state |= {f"{module}.{stem}.{suffix}": tensor for suffix, tensor in parts.items()}
    save_file({k: t.contiguous().clone() for k, t in state.items()}, tmp_path / "model.safetensors")
    model.config.update({"quantization_config": settings, "architectures": [name]})
    model.config.save_pretrained(tmp_path)
    loaded = bitlathe.load(tmp_path, exact=True)
    assert {p.bits for key, p in loaded.named_parameters() if key.endswith("_proj")} == {4}
    assert error(logits(loaded), logits(model)) < 1e-4


def with_experts(name):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    if name.startswith("Gemma4"):
        sizes |= {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
        sizes |= {"hidden_size_per_layer_input": 0, "global_head_dim": 16}
    elif name.startswith("Qwen3VL"):
        sizes["rope_parameters"] = {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}
        eyes = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8}
        sizes = {"text_config": sizes, "vision_config": eyes | {"deepstack_visual_indexes": []}}
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes)).eval()


def test_gptq_with_one_expert_left_in_float(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8, "vocab_size": 64}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, num_local_experts=3)
    folder, is_quantized = tmp_path / "gptq", re.compile(r"experts\.[02]").search
    floats = write_gptq_model(folder, config, tmp_path / "floats", is_quantized)
    with pytest.warns(UserWarning, match="become floats .fused with a float one"):
        assert error(logits(bitlathe.load(folder)), logits(floats)) < 1e-4


def test_gptq_of_gpt2_whose_weights_are_transposed(tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64, n_positions=16)
    floats = write_gptq_model(
        tmp_path / "gptq", config, tmp_path / "floats", lambda n: ".c_" in n and "weight" in n, True
    )
    assert error(logits(bitlathe.load(tmp_path / "gptq", exact=True)), logits(floats)) < 1e-4


def test_a_head_with_values_of_its_own_is_not_tied(tmp_path):
    folder = copy("gptq", tmp_path)
    with json_in(folder / "config.json") as config:
        config["tie_word_embeddings"] = True
    assert torch.equal(logits(bitlathe.load(folder)), logits(bitlathe.load(FIXTURES / "gptq")))
    with tensors_in(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    model = bitlathe.load(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
