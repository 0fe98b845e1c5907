"""`bitlathe quantize` for other tools."""

import errno
import os
import signal
from pathlib import Path

import gguf
import peft
import psutil
import pytest
import torch
from formats.helpers import FIXTURES, error, logits
from formats.tiny_models import byte_level_tokenizer, float_model

import bitlathe

PLAIN = ("--calibration", "none")


def original(folder, **changes):
    float_model(**changes).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("out", "options", "settings"),
    [
        ("m.gguf", [], {"format": "gguf"}),
        ("m", ["--gguf-type", "iq4_nl"], {"gguf_type": "IQ4_NL"}),
        ("m", ["--format", "mlx", "--bits", 3], {"format": "mlx", "bits": 3}),
        ("m", ["--format", "compressed-tensors"], {"format": "compressed-tensors"}),
        ("m", ["--scale-bits", 8], {"scale_bits": 8}),
    ],
)
def test_it_writes_what_quantize_makes(run, tmp_path, out, options, settings):
    source = original(tmp_path / "float")
    for _ in range(2):  # its own output may be replaced
        status, _, notes = run("quantize", source, tmp_path / out, *PLAIN, *options)
        assert status == 0, notes
    assert (tmp_path / out).is_file() == ("gguf" in str(settings))
    bitlathe.quantize(expected := float_model(), exact=True, **settings)
    assert error(logits(bitlathe.load(tmp_path / out, exact=True)), logits(expected)) < 1e-5


def test_a_folder_keeps_its_scale_bits(run, tmp_path):
    source, out = original(tmp_path / "float"), tmp_path / "out"
    for own, other in [(16, 8), (8, 16)]:
        options = ["--scale-bits", own, "--skip", "*.up_proj", *PLAIN]
        assert run("quantize", source, tmp_path / "ours", *options)[0] == 0
        status, _, notes = run("quantize", tmp_path / "ours", out, "--scale-bits", other)
        assert (status, f"with scale_bits={own}" in " ".join(notes.split())) == (1, True)
        assert run("quantize", tmp_path / "ours", out, "--bits", 4)[0] == 0
        scales = bitlathe.load(out).state_dict()["model.layers.0.mlp.up_proj.weight.scales"]
        assert 8 * scales.itemsize == own


def test_an_adapter_is_merged_and_then_calibrated(run, tmp_path):
    source, out = original(tmp_path / "float"), tmp_path / "m.gguf"
    lora = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(float_model(), lora)).save_pretrained(tmp_path / "lora")
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over 12345 " * 20)
    options = ["--adapter", tmp_path / "lora", "--calibration", tmp_path / "text.txt"]
    status, _, notes = run("quantize", source, out, "--gguf-type", "Q8_0", *options)
    assert status == 0, notes
    with torch.no_grad():
        expected = logits(tuned.eval())
    assert error(logits(float_model()), expected) > 0.2
    assert error(logits(bitlathe.load(out, exact=True)), expected) < 0.05
    matrices = [tensor for tensor in gguf.GGUFReader(out).tensors if len(tensor.shape) > 1]
    assert {tensor.tensor_type.name for tensor in matrices} == {"Q8_0"}


def test_a_quantized_model_keeps_its_codes(run, tmp_path):
    source = FIXTURES / "gguf-qwen3" / "model.gguf"
    assert run("quantize", source, tmp_path / "mlx", "--format", "mlx")[0] == 0
    models = [bitlathe.load(each, exact=True) for each in (source, tmp_path / "mlx")]
    assert error(*map(logits, models)) < 1e-5
    status, _, notes = run("quantize", source, tmp_path / "m.gguf", "--gguf-type", "Q8_0")
    assert (status, "leave out --gguf-type" in notes) == (1, True)


@pytest.mark.parametrize(
    ("out", "options", "changes", "message"),
    [
        ("m.gguf", ["--format", "mlx"], {}, "names a GGUF file"),
        ("m", ["--format", "onnx"], {}, "format must be"),
        ("m.gguf", ["--gguf-type", "Q9"], {}, "gguf_type must be"),
        ("float/config.json", ["--format", "gguf"], {}, "bitlathe did not write"),
        ("m.gguf", [], {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("m.gguf", [], {"vocab_size": 64}, "and the model only 64"),
        ("m", ["--format", "mlx"], {"hidden_act": "relu"}, "hidden_act='relu'"),
    ],
)
def test_it_refuses_before_it_reads_a_weight(run, tmp_path, out, options, changes, message):
    source = original(tmp_path / "float", **changes)
    (source / "model.safetensors").write_bytes(b"")
    status, _, notes = run("quantize", source, tmp_path / out, *options)
    assert (status, message in " ".join(notes.split())) == (1, True), notes
    assert list(tmp_path.iterdir()) == [source]


def test_a_source_is_kept_if_converting_it_in_place_leaves_its_tower_out(run, tmp_path):
    source, ours = original(tmp_path / "float", name="gemma3"), tmp_path / "ours"
    assert run("quantize", source, ours, *PLAIN)[0] == 0
    before = (ours / "model.safetensors").read_bytes()
    with pytest.warns(UserWarning, match="only the language|which has more than the new one"):
        assert run("quantize", ours, ours, "--format", "mlx")[0] == 0
    assert (ours / "before-bitlathe-1" / "model.safetensors").read_bytes() == before
    assert hasattr(bitlathe.load(ours / "before-bitlathe-1").model, "vision_tower")


@pytest.mark.parametrize("name", ["ours", "ours.gguf"])
def test_a_float_model_that_we_saved_is_not_rounded_in_place(run, tmp_path, name):
    format = "gguf" if "." in name else None
    bitlathe.save(float_model(), tmp_path / name, format=format, tokenizer=byte_level_tokenizer())
    status, _, notes = run("quantize", tmp_path / name, tmp_path / name, *PLAIN)
    assert (status, "whose own weights would be lost" in notes) == (1, True)


@pytest.mark.parametrize("name", ["ours", "ours.gguf"])
def test_in_place_where_an_open_file_cannot_be_renamed(run, tmp_path, monkeypatch, name):
    assert run("quantize", original(tmp_path / "float"), tmp_path / name, *PLAIN)[0] == 0
    replace = Path.replace

    def as_on_windows(source, target):
        if {str(source), str(target)} & {file.path for file in psutil.Process().open_files()}:
            raise PermissionError(f"{source} is being used by another process")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    status, _, notes = run("quantize", tmp_path / name, tmp_path / name)
    assert status == 0, notes
    assert not list(tmp_path.rglob("before-*"))


@pytest.mark.parametrize("name", ["out", "out/m.gguf"])
def test_what_a_killed_export_left_is_gone_before_the_next_writes(run, tmp_path, monkeypatch, name):
    (part := tmp_path / "out" / ".bitlathe-new-killed").mkdir(parents=True)
    (part / "unfinished").write_text("large")

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    status, _, notes = run("quantize", original(tmp_path / "float"), tmp_path / name, *PLAIN)
    assert status == 1
    assert f"No space left on device: {str(tmp_path / 'out')!r}" in notes
    assert list((tmp_path / "out").iterdir()) == []


def test_sigterm_leaves_nothing(run, tmp_path, monkeypatch):
    source = original(tmp_path / "float")
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGTERM))
    assert run("quantize", source, tmp_path / "out" / "m.gguf", *PLAIN)[0] == 128 + signal.SIGTERM
    assert not (tmp_path / "out").exists()


def test_what_is_no_language_model_gets_8_bits(run, tmp_path):
    float_model().model.save_pretrained(tmp_path / "float")
    byte_level_tokenizer().save_pretrained(tmp_path / "float")
    for options, bits in [([], 8), (["--bits=4"], 4)]:
        assert run("quantize", tmp_path / "float", tmp_path / "out", *options)[0] == 0
        assert bitlathe.load(tmp_path / "out").layers[0].mlp.up_proj.bits == bits
