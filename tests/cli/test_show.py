"""`bitlathe show` agrees with the loaded model, and downloads no weights."""

import json
import shutil

import numpy
import pytest
import torch
from formats.helpers import FIXTURES, rewrite_gguf
from formats.hub import NAME, serving
from formats.test_drafters import published
from formats.tiny_models import float_model

from bitlathe._models.sources import ModelSource
from bitlathe.nn._slots import model_bytes

THINKER = "{% if tools %}<tool_call>{% endif %}<think></think>"


def shown(run, *arguments):
    status, out, notes = run("show", *arguments, "--json", "--device=cpu")
    assert status == 0, notes
    return json.loads(out)


def loaded(source):
    return ModelSource("generate", str(source), {}).load(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("name", ["gguf-llama", "gguf-gemma4-experts", "awq", "mlx", "float"])
def test_the_size_is_that_of_the_loaded_model(run, tmp_path, name):
    source = tmp_path if name == "float" else FIXTURES / name
    float_model("qwen3_moe", tie_word_embeddings=True).save_pretrained(tmp_path)
    facts, model = shown(run, source), loaded(source)
    assert facts["memory_bytes"] == pytest.approx(model_bytes(model), rel=0.05)
    assert facts["parameters"] == sum(tensor.numel() for tensor in model.parameters())
    assert facts["model_class"] == type(model).__name__
    assert facts["native_step"]


def test_a_float_model_with_a_drafter_tools_and_reasoning(run, tmp_path, monkeypatch):
    published(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(THINKER)
    expected = {"family": "Qwen3.5", "types": {"float32": 1}, "quantized_on_load": 4}
    expected |= dict.fromkeys(("drafter", "tools", "reasoning", "fits"), True)
    # Keys and values of 16 bits, for the two heads of 16 in its one layer of full attention.
    expected |= {"context": 128, "cache_bytes_per_token": 2 * 2 * 2 * 16}
    assert shown(run, tmp_path).items() >= expected.items()
    monkeypatch.setattr("bitlathe._models.summary.most_bytes", lambda device: 1000)
    table = run("show", tmp_path)[1]
    assert "\nfits here    no (" in table
    assert "once quantized to 4 bits" in table


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_on_the_hub_it_reads_one_header_and_lists_the_files(
    run, tmp_path, monkeypatch, takes_ranges
):
    source, padding = FIXTURES / "gguf-qwen3" / "model.gguf", numpy.zeros(2 << 20, "f4")
    with serving(tmp_path, monkeypatch) as hub:
        hub.remote.mkdir()
        hub.takes_ranges = takes_ranges
        rewrite_gguf(source, hub.remote / "m-Q8_0.gguf", tensors={"v.a": (padding, None)})
        shutil.copy(FIXTURES / "gguf-llama" / "model.gguf", hub.remote / "m\x1b[2J-Q4_0.gguf")
        facts = shown(run, f"{NAME}:Q8_0")
        assert facts["family"] == "Qwen3"
        assert facts["files"] == {path.name: path.stat().st_size for path in hub.remote.iterdir()}
        assert hub.sent_bytes < padding.nbytes / 2 or not takes_ranges
        table = run("show", NAME)[1]
        assert "family       Llama" in table
        assert "m-Q8_0.gguf" in table
        assert "\x1b" not in table
        assert not hub.fetched()


def test_an_encoder_has_no_rows_on_generating(run, tmp_path):
    float_model().model.save_pretrained(tmp_path)
    table = run("show", tmp_path)[1]
    assert "once quantized to 8 bits" in table
    assert "KV cache" not in table
