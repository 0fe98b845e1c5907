"""The races against the real llama.cpp. They need llama-cpp-python, which compiles on install."""

import importlib.util
from pathlib import Path

import pytest
import torch
from bench.command import peers_of, race
from bench.scripts import load

import bitlathe


def test_every_format_gives_the_right_output_with_and_without_repacking():
    data = race("--shapes", "512x1024,515x1024", "--rows", "1,5", "--peers", "llama.cpp")
    formats = ["Q2_K", "Q2_K", "Q3_K", "Q4_0", "Q5_K", "Q6_K", "Q8_0", "Q8_0"]
    assert len(data["cells"]) == 32
    for cell in data["cells"]:
        assert cell["declined"] == {}
        assert f"llama.cpp {formats[cell['bits'] - 1]}" in peers_of(cell)


def test_a_named_folder_is_used_and_is_not_taken_for_the_fork():
    folder = Path(importlib.util.find_spec("llama_cpp").origin).parent / "lib"
    options = ("--shapes", "512x576", "--bits", "4", "--rows", "1", "--peers", "llama.cpp")
    (cell,) = race(*options, "--llama-cpp", folder)["cells"]
    assert peers_of(cell) == {"llama.cpp Q4_0"}
    assert cell["declined"] == {"llama.cpp Q4_K": "K = 576 is not a multiple of 256"}
    with pytest.raises(ValueError, match=r"no ik_llama\.cpp at"):
        race("--ik-llama-cpp", next(folder.glob("*ggml-cpu.*")))


def test_the_whole_model_is_the_same_model_on_both_sides(tmp_path):
    script = load("whole_model")
    config = script.llama_1b(2)
    config.update({"vocab_size": 512, "hidden_size": 512, "intermediate_size": 256})
    config.update({"num_attention_heads": 8, "num_key_value_heads": 2})
    model = script.random_model(config)
    for layer in model.model.layers:  # sharp attention, so that misplaced rotary rows would show
        layer.self_attn.q_proj.weight *= 16
    prompt = torch.arange(24)[None]

    script.write_float_gguf(model, tmp_path / "f16.gguf")
    unrounded = script.LlamaCpp(tmp_path / "f16.gguf", 32, False)
    assert script.correlation(script.Ours(model), unrounded, prompt) > 0.999

    script.write_q4_0(model, tmp_path / "q4.gguf")
    types = {
        t.name: t.tensor_type.name for t in script.gguf.GGUFReader(tmp_path / "q4.gguf").tensors
    }
    assert (types["token_embd.weight"], types["blk.0.ffn_up.weight"]) == ("Q6_K", "Q4_0")
    assert "output.weight" not in types

    bitlathe.quantize(model, bits=4)
    ours, theirs = script.Ours(model), script.LlamaCpp(tmp_path / "q4.gguf", 32, True)
    total = ours.run(prompt, 3)
    assert all(0 < part < whole for part, whole in zip(ours.inside[0], total, strict=True))
    theirs.run(prompt, 3)
    assert theirs.model.n_tokens == 27


def test_the_whole_model_report():
    script = load("whole_model")
    runs = [[script.Times(*times)] for times in ((1, 0.04), (0.75, 0.02), (2, 0.03))]
    assert script.report(*runs).splitlines() == [
        "prompt: bitlathe 1,000.0 ms (750.0 ms or 75% in its layers), "
        "llama.cpp 2,000.0 ms, lead 2.00x",
        "each generated token: bitlathe 40.0 ms (20.0 ms or 50% in its layers), "
        "llama.cpp 30.0 ms, lead 0.75x",
    ]
