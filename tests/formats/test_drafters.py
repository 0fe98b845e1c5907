"""Qwen3.5's MTP layers, which transformers drops, go wherever the model goes."""

import gguf
import pytest
import torch
import transformers
from formats.helpers import error, logits, tensors_in
from formats.tiny_models import byte_level_tokenizer, float_model

import bitlathe
from bitlathe._models.sources import ModelSource

FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text"]
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def published(folder, name="qwen3_5_text"):
    """A float folder with the names that Qwen's have. Returns the drafter's tensors."""
    float_model(name).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    with tensors_in(folder) as tensors:
        own = {
            key.replace("model.layers.1.", "mtp.layers.0."): tensor.flip(-1)
            for key, tensor in tensors.items()
            if key.startswith("model.layers.1.")
        }
        own |= {f"mtp.{norm}.weight": torch.randn(64).half().float() / 4 for norm in NORMS}
        own["mtp.fc.weight"] = torch.randn(64, 128).half().float()
        tensors |= own
    return own


def as_floats(folder):
    return ModelSource("test", str(folder), {}).load_float(torch.device("cpu"), None)


def drafter_of(model):
    return {key: tensor.dequantize() for key, tensor in model.mtp.named_parameters("mtp")}


def assert_same(found, expected, atol=0.0):
    torch.testing.assert_close(found, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_float_folder_gives_its_drafter(name, tmp_path):
    own, found = published(tmp_path, name), drafter_of(model := as_floats(tmp_path))
    for key in own:
        if ".experts." not in key:
            assert torch.equal(found[key], own[key]), key
    if "moe" in name:
        halves = [own[f"mtp.layers.0.mlp.experts.2.{it}_proj.weight"] for it in ("gate", "up")]
        assert torch.equal(found["mtp.layers.0.mlp.experts.gate_up_proj"][2], torch.cat(halves))
    assert error(logits(model), logits(float_model(name))) < 1e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_quantized_saved_and_loaded(name, tmp_path):
    published(source := tmp_path / "float", name)
    bitlathe.quantize(model := as_floats(source))
    assert model.mtp.fc.weight.bits == 4
    auto, config = transformers.AutoModelForCausalLM, bitlathe.BitlatheConfig()
    bitlathe.save(model, tmp_path / "ours")
    others = [auto.from_pretrained(source, quantization_config=config)]
    others += [bitlathe.load(tmp_path / "ours"), auto.from_pretrained(tmp_path / "ours")]
    for other in others:
        assert_same(drafter_of(other), drafter_of(model))


def test_calibration_only_rounds_it(tmp_path):
    published(tmp_path)
    plain, calibrated = as_floats(tmp_path), as_floats(tmp_path)
    bitlathe.quantize(plain)
    bitlathe.quantize(calibrated, calibration=[torch.randint(300, (1, 64))])
    assert_same(drafter_of(calibrated), drafter_of(plain))


@pytest.mark.parametrize("name", FAMILIES)
def test_in_gguf_it_is_the_last_block(name, tmp_path):
    own = published(tmp_path / "float", name)
    bitlathe.quantize(model := as_floats(tmp_path / "float"), gguf_type="Q8_0")
    bitlathe.save(model, path := tmp_path / "m.gguf", format="gguf")
    reader = gguf.GGUFReader(path)
    keys = {key.partition(".")[2]: field.contents() for key, field in reader.fields.items()}
    assert (keys["block_count"], keys["nextn_predict_layers"]) == (3, 1)
    tensors = {it.name: gguf.dequantize(it.data, it.tensor_type) for it in reader.tensors}
    for theirs, ours in zip(("enorm", "hnorm", "shared_head_norm"), NORMS, strict=True):
        found = torch.tensor(tensors[f"blk.2.nextn.{theirs}.weight"])
        assert torch.equal(found, own[f"mtp.{ours}.weight"] + 1)
    assert tensors["blk.2.nextn.eh_proj.weight"].shape == (64, 128)
    assert_same(drafter_of(bitlathe.load(path)), drafter_of(model), atol=2e-7)


@pytest.mark.parametrize("format", ["mlx", "compressed-tensors"])
def test_other_formats_keep_the_model(format, tmp_path):
    published(tmp_path / "float")
    bitlathe.quantize(model := as_floats(tmp_path / "float"), format=format, exact=True)
    bitlathe.save(model, tmp_path / "out", format=format)
    again = bitlathe.load(tmp_path / "out", exact=True)
    assert error(logits(again), logits(model)) < 1e-5
    assert hasattr(again, "mtp") == (format != "mlx")


def test_a_part_of_one_is_passed_over_as_transformers_does(tmp_path):
    published(tmp_path)
    with tensors_in(tmp_path) as tensors:
        del tensors["mtp.fc.weight"]
    assert not hasattr(as_floats(tmp_path), "mtp")


def test_a_state_dict_from_before_it_was_kept_still_loads(tmp_path):
    published(tmp_path)
    bitlathe.quantize(before := float_model("qwen3_5_text"))
    bitlathe.quantize(model := as_floats(tmp_path))
    assert not model.load_state_dict(before.state_dict()).missing_keys
