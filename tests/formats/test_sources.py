"""Folders, files and repositories as people have them."""

import json
import shutil

import gguf
import numpy
import pytest
import torch
import transformers
from formats.helpers import (
    FIXTURES,
    assert_is,
    copy,
    error,
    json_in,
    logits,
    rewrite_gguf,
    shard,
    tensors_in,
)

import bitlathe
from bitlathe import CheckpointError

INDEX = "model.safetensors.index.json"


def upper(value):
    if isinstance(value, dict):
        words = ("quant_method", "version", "format", "mode", "strategy", "type", "packing_format")
        return {k: v.upper() if k in words and v else upper(v) for k, v in value.items()}
    return value


@pytest.mark.parametrize("name", ["gptq", "awq", "auto-round", "compressed-packed", "mlx"])
def test_a_config_with_a_mark_windows_line_ends_and_capitals(name, tmp_path):
    folder = copy(name, tmp_path)
    text = json.dumps(upper(json.loads((folder / "config.json").read_text())), indent=2)
    assert any(word in text for word in ("GPTQ", "AWQ", "AUTO-ROUND", "TENSORS", "AFFINE"))
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5]}', encoding="utf-8-sig")
    assert_is(name, folder)
    assert bitlathe.load(folder).generation_config.eos_token_id == [5]


def test_an_old_gptq_folder(tmp_path):
    folder = copy("gptq", tmp_path)
    with json_in(folder / "config.json") as config:
        settings = config.pop("quantization_config")
    del settings["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    with tensors_in(folder) as tensors:
        tensors["model.layers.0.self_attn.q_proj.bias"] = torch.zeros(64)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    path = (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_is("gptq", folder)
    shutil.copy(path, folder / "other.safetensors")
    with pytest.raises(CheckpointError, match=r"several models.*32g.safetensors, other"):
        bitlathe.load(folder)
    assert_is("gptq", path)
    assert_is("gptq", folder, filename=path.name)


def test_an_old_awq_folder(tmp_path):
    folder = copy("awq", tmp_path)
    with json_in(folder / "config.json") as config:
        del config["quantization_config"]
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))
    assert_is("awq", folder)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:gptq"}),
        ("gptq", {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}),
        ("gptq", {"quant_method": "auto-round"}),
        ("awq", {"quant_method": "auto-round", "packing_format": "auto_round:awq"}),
    ],
)
def test_auto_rounds_other_names_for_its_packings(name, settings, tmp_path):
    folder = copy(name, tmp_path)
    with json_in(folder / "config.json") as config:
        own = config["quantization_config"]
        config["quantization_config"] = settings | {
            key: own[key] for key in ("bits", "group_size", "sym", "dynamic") if key in own
        }
    assert_is(name, folder)


def test_awqs_scaled_activation(tmp_path):
    """AutoAWQ multiplies the next layer's inputs by `scales`, and divides the activation."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.GPTNeoXConfig(vocab_size=64, num_attention_heads=2, **sizes)
    (model := transformers.GPTNeoXForCausalLM(config).eval()).save_pretrained(tmp_path / "awq")
    with json_in(tmp_path / "awq" / "config.json") as content:
        content["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 32}
    with tensors_in(tmp_path / "awq") as tensors:
        tensors["gpt_neox.layers.0.mlp.act.scales"] = scales = torch.rand(64) + 2
        tensors["gpt_neox.layers.0.mlp.dense_4h_to_h.weight"] *= scales
    loaded = bitlathe.load(tmp_path / "awq")
    bitlathe.save(loaded, tmp_path / "ours")
    for each in (loaded, bitlathe.load(tmp_path / "ours")):
        assert error(logits(each), logits(model)) < 1e-5


def test_shards_with_a_true_a_stale_and_no_index(tmp_path):
    folder = copy("gptq", tmp_path)
    names = shard(folder)
    assert_is("gptq", folder)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace("of-00003", "of-00007"))
    assert_is("gptq", folder)
    (folder / INDEX).unlink()
    assert_is("gptq", folder)
    (folder / names[1]).unlink()
    with pytest.raises(CheckpointError, match=f"{names[1]} is missing"):
        bitlathe.load(folder)


def test_an_index_left_over_from_the_float_model(tmp_path):
    folder = copy("mlx", tmp_path)
    (folder / INDEX).write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')
    assert_is("mlx", folder)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors"])
def test_a_shard_outside_the_folder(name, tmp_path):
    folder = copy("awq", tmp_path)
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": name.format(tmp_path)}}))
    with pytest.raises(CheckpointError, match=rf"{INDEX} puts a in .* no file of that folder"):
        bitlathe.load(folder)
    with pytest.raises(ValueError, match="filename must name a file inside"):
        bitlathe.load(folder, filename=name.format(tmp_path))


@pytest.mark.parametrize("name", ["awq", "gguf-mistral-split"])
def test_links_to_nameless_blobs(name, tmp_path):
    folder = copy(name, tmp_path)
    for number, path in enumerate(sorted(folder.glob("[cm]*"))):
        path.symlink_to(blob := path.rename(tmp_path / str(number)))
    assert_is(name, folder)
    assert_is(name, path)
    blob.unlink()
    with pytest.raises(CheckpointError, match="a link to a file that is missing"):
        bitlathe.load(folder)


def test_gguf_files_by_folder_by_name_and_with_no_suffix(tmp_path):
    for name in ("a[1].gguf", "sha256-0123"):
        shutil.copy(FIXTURES / "gguf-qwen3" / "model.gguf", tmp_path / name)
    shutil.copy(FIXTURES / "awq" / "config.json", tmp_path)  # repositories keep the original's
    assert_is("gguf-qwen3", tmp_path)
    assert_is("gguf-qwen3", str(tmp_path / "sha256-0123"))
    shutil.copy(FIXTURES / "gguf-qwen2" / "model.gguf", tmp_path / "B.GGUF")
    with pytest.raises(CheckpointError, match=r"several models.*B.GGUF, a\[1\].gguf$"):
        bitlathe.load(tmp_path)
    assert_is("gguf-qwen2", tmp_path, filename="B.GGUF")
    with pytest.raises(CheckpointError, match=r"c\.gguf is missing"):
        bitlathe.load(tmp_path / "c.gguf")


def test_a_model_is_told_from_its_neighbours_by_the_headers(tmp_path):
    source = FIXTURES / "gguf-qwen3" / "model.gguf"
    shutil.copy(source, tmp_path / "model-Q8_0-imatrix.gguf")
    rewrite_gguf(source, tmp_path / "imatrix_unsloth.gguf", {"general.type": "imatrix"})
    rewrite_gguf(source, tmp_path / "eyes.gguf", {"general.architecture": "clip"})
    layers = [it.name for it in gguf.GGUFReader(source).tensors if it.name.startswith("blk.")]
    drafter = {"blk.1.nextn.enorm.weight": (numpy.ones(4, "f4"), None)}
    rewrite_gguf(source, tmp_path / "mtp-model.gguf", tensors=dict.fromkeys(layers) | drafter)
    assert_is("gguf-qwen3", tmp_path)
    shutil.copy(FIXTURES / "gguf-qwen2" / "model.gguf", tmp_path / "model.Q4_0.gguf")
    assert_is("gguf-qwen3", f"{tmp_path}:q8_0")
    assert_is("gguf-qwen2", f"{tmp_path}:Q4_0")


def test_no_pickle_and_no_remote_code(tmp_path):
    folder = copy("gptq", tmp_path)
    (folder / "custom.py").write_text("raise SystemExit('remote code ran')")
    with json_in(folder / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "custom.Model", "AutoConfig": "custom.Config"}
    assert_is("gptq", folder)
    with json_in(folder / "config.json") as config:
        config["architectures"] = ["Model"]
    with pytest.raises(CheckpointError, match="no remote code"):
        bitlathe.load(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is a pickle"):
        bitlathe.load(folder)
