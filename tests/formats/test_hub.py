"""Models by name, with a cold cache, a warm one and no network."""

import shutil

import pytest
import torch
from formats.helpers import FIXTURES, assert_is, logits, rewrite_gguf, shard
from formats.hub import NAME, serving
from formats.tiny_models import byte_level_tokenizer, float_model

import bitlathe
from bitlathe import CheckpointError
from bitlathe._models.sources import ModelSource


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize(("revision", "lists_files"), [(None, True), ("v2", True), (None, False)])
def test_only_the_models_own_files_are_fetched_and_they_serve_offline(hub, revision, lists_files):
    hub.lists_files = lists_files
    shutil.copytree(FIXTURES / "awq", hub.remote)
    names = shard(hub.remote)
    for other in ("consolidated.safetensors", "pytorch_model.bin", "model.gguf", "custom.py"):
        (hub.remote / other).touch()
    assert_is("awq", NAME, revision=revision)
    assert hub.fetched() == sorted(["config.json", "model.safetensors.index.json", *names])
    assert_is("awq", NAME, revision=revision)
    hub.stop()
    assert_is("awq", NAME, revision=revision)


def test_one_of_a_repositorys_gguf_models(hub):
    shutil.copytree(FIXTURES / "gguf-mistral-split", hub.remote / "Q4_0")
    assert_is("gguf-mistral-split", NAME)
    shutil.copy(FIXTURES / "gguf-qwen2" / "model.gguf", hub.remote / "big[q5].gguf")
    with pytest.raises(CheckpointError, match=r"several models.*Q4_0/model-00001-of-00002.gguf, b"):
        bitlathe.load(NAME)
    with pytest.raises(CheckpointError, match=r"user/model has no file q5.gguf; it has Q4_0/model"):
        bitlathe.load(NAME, filename="q5.gguf")
    assert "big[q5].gguf" not in hub.fetched()
    assert_is("gguf-qwen2", NAME, filename="big[q5].gguf")
    hub.stop()
    assert_is("gguf-qwen2", NAME, filename="big[q5].gguf")


def test_a_push_is_seen_and_an_unknown_name_is_said(hub):
    for name, commit in (("awq", "a"), ("gptq", "b")):
        model, hub.commit = bitlathe.load(FIXTURES / name), commit * 40
        bitlathe.save(model, hub.remote)
        assert torch.equal(logits(bitlathe.load(NAME)), logits(model))
    with pytest.raises(CheckpointError, match="'user/other' is not a folder, and could not be"):
        bitlathe.load("user/other")


def publish(hub, files):
    for name, fixture in files.items():
        (hub.remote / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(FIXTURES / f"gguf-{fixture}" / "model.gguf", hub.remote / name)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("{}:Q8_0", "m-Q8_0.gguf"),
        ("hf.co/{}:q8_0", "m-Q8_0.gguf"),
        ("{}:m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("{}/m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("{}@v2:Q8_0", "m-Q8_0.gguf"),
        ("hf://{}/m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("https://huggingface.co/{}/blob/main/m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("https://huggingface.co/{}/resolve/v2/F16/m%20F16.gguf?download=true", "m F16.gguf"),
        ("{}:F16", "m F16.gguf"),
        ("{}/F16", "m F16.gguf"),
        ("{}:Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("{}:Q4_K_M", "m-Q4_K_M.gguf"),
        ("{}:latest", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/{}/tree/main", "m-Q4_K_M.gguf"),
    ],
)
def test_a_gguf_file_as_people_name_it(hub, name, file):
    names = ["m-Q8_0.gguf", "F16/m F16.gguf", "m-BF16.gguf", "m-Q4_K_M.gguf"]
    publish(hub, dict.fromkeys([*names, "m-UD-Q4_K_XL.gguf", "m-UD-Q4_K_M.gguf"], "qwen3"))
    source = hub.remote / names[0]
    rewrite_gguf(source, hub.remote / "mmproj-Q8_0.gguf", {"general.architecture": "clip"})
    assert type(bitlathe.load(name.format(NAME))).__name__ == "Qwen3ForCausalLM"
    assert hub.fetched() == [file]
    hub.stop()
    assert type(bitlathe.load(name.format(NAME))).__name__ == "Qwen3ForCausalLM"


def test_a_folder_as_people_name_it(hub):
    shutil.copytree(FIXTURES / "awq", hub.remote)
    shutil.copytree(FIXTURES / "gptq", hub.remote / "small")
    for name in (f"{NAME}/", f"{hub.url}/{NAME}", f"hf.co/{NAME}/blob/main/model.safetensors"):
        assert_is("awq", name)
    assert_is("gptq", f"{NAME}/small")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{NAME}:Q5_0", "no GGUF file of the type Q5_0; it has m-Q8_0.gguf"),
        (f"{NAME}/nothing", "has no file or folder nothing"),
        ("llama3.2:3b", "ollama show --modelfile"),
        ("https://example.invalid/m.gguf", "not the address of a model on the Hugging Face Hub"),
        ("remote/other/m.gguf", "m.gguf is missing"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(hub, name, message, monkeypatch):
    publish(hub, {"m-Q8_0.gguf": "qwen3"})
    monkeypatch.chdir(hub.remote.parent)
    with pytest.raises(CheckpointError, match=message):
        bitlathe.load(name)


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_the_cache_serves_at_once_while_the_hub_refuses(hub, status):
    float_model().save_pretrained(hub.remote)
    byte_level_tokenizer().save_pretrained(hub.remote)

    def loaded():
        hub.requests.clear()
        source = ModelSource("generate", NAME, {})
        assert source.tokenizer().chat_template
        return logits(source.load_float(torch.device("cpu"), None))

    expected = loaded()
    for refusals in ({}, {"/": (status, {})}):
        hub.refusals = refusals
        assert torch.equal(loaded(), expected)
        assert len(hub.requests) == 1


@pytest.mark.parametrize("is_begun", [False, True])
def test_a_gated_model_gets_the_hubs_advice(hub, is_begun):
    shutil.copytree(FIXTURES / "awq", hub.remote)
    headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Accept its licence first."}
    hub.refusals = {"/model.safetensors" if is_begun else "/resolve/": (403, headers)}
    with pytest.raises(CheckpointError, match="Accept its licence first"):
        bitlathe.load(NAME)


@pytest.mark.parametrize("name", ["gguf-qwen3", "awq", "float"])
def test_a_model_that_cannot_fit_is_refused_before_its_download(hub, name, monkeypatch):
    if name == "float":
        float_model().save_pretrained(hub.remote)
    else:
        shutil.copytree(FIXTURES / name, hub.remote)
    monkeypatch.setattr("bitlathe._models.sizing.most_bytes", lambda device: 10_000)
    with pytest.raises(ValueError, match=r"would take \d+.\d kB of memory.* has 10.0 kB"):
        ModelSource("generate", NAME, {}).files()
    assert not [file for file in hub.fetched() if file.endswith((".gguf", ".safetensors"))]


def test_so_is_one_that_the_disk_cannot_hold(hub, monkeypatch):
    publish(hub, {"m.gguf": "qwen3"})
    usage = shutil.disk_usage(hub.remote)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(CheckpointError, match=r"to download, and the disk .* has 1.0 kB free"):
        bitlathe.load(NAME)
