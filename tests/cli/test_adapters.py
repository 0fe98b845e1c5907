"""Whatever peft saves runs, and merges, to the tuned model's logits."""

import json

import peft
import pytest
import torch
import transformers
from formats.helpers import error, json_in, logits
from formats.hub import NAME, serving
from formats.test_drafters import published
from formats.tiny_models import byte_level_tokenizer, float_model

import bitlathe
from bitlathe._cli.loading import load_quantized
from bitlathe._models.sources import ModelSource

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
EIGHT = ("--bits=8", "--group-size=16", "--calibration=none")
ROUNDING = 0.03
"""Of the logits, from weights of 8 bits. Every adapter here moves them by over 0.2."""


def lora(*targets, **settings):
    return peft.LoraConfig(r=4, target_modules=list(targets), **settings)


def tune(model, config, folder, **options):
    """Returns the tuned model's logits."""
    before, tuned = logits(model), peft.get_peft_model(model, config)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.15
    tuned.eval().save_pretrained(folder, **options)
    after = logits(tuned)
    assert error(before, after) > 0.2
    return after


def base(folder, name="llama", **changes):
    (model := float_model(name, **changes)).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return model


def attached(folder, adapter):
    source = ModelSource(
        "generate", str(folder), {"bits": 8, "group_size": 16}, True, adapter=str(adapter)
    )
    return source, load_quantized(source, torch.device("cpu"), torch.float32)


def assert_runs_and_merges(run, folder, expected):
    assert error(logits(attached(folder / "base", folder / "lora")[1]), expected) < ROUNDING
    status, _, notes = run(
        "quantize", folder / "base", folder / "out", "--adapter", folder / "lora", *EIGHT
    )
    assert status == 0, notes
    merged = bitlathe.load(folder / "out", exact=True)
    assert error(logits(merged), expected) < ROUNDING
    return merged


KINDS = {
    "the head": lora("lm_head"),
    "the embeddings": lora("embed_tokens"),
    "both ends": lora("embed_tokens", "lm_head"),
    "a whole head": lora("q_proj", modules_to_save=["lm_head"]),
    "whole embeddings": lora("q_proj", modules_to_save=["embed_tokens"]),
    "both ends, tied": lora("embed_tokens", "lm_head", ensure_weight_tying=True),
    "some tokens": lora("v_proj", trainable_token_indices=[1, 17, 40]),
    "dora": lora("v_proj", "up_proj", use_dora=True, use_rslora=True),
    "a residual base": lora("v_proj", "up_proj", "down_proj", init_lora_weights="pissa"),
    "repeated layers": lora("v_proj", "up_proj", layer_replication=[(0, 1), (0, 1)]),
    "ia3": peft.IA3Config(
        target_modules=["v_proj", "k_proj", "q_proj", "up_proj", "o_proj", "down_proj"],
        feedforward_modules=["down_proj"],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_model_whose_head_is_its_embeddings(run, tmp_path, kind):
    model = base(tmp_path / "base", tie_word_embeddings=True)
    merged = assert_runs_and_merges(run, tmp_path, tune(model, KINDS[kind], tmp_path / "lora"))
    is_tied = merged.lm_head.weight is merged.model.embed_tokens.weight
    assert is_tied == merged.config.tie_word_embeddings
    assert is_tied == (kind not in list(KINDS)[:5])


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("whole", [None, ["embed_tokens", "lm_head"]])
def test_new_tokens_with_their_tokenizer_template_and_end(run, tmp_path, is_tied, whole):
    model = base(
        tmp_path / "base", vocab_size=len(byte_level_tokenizer()), tie_word_embeddings=is_tied
    )
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = "{{ messages[0].content }}<done>"
    tokenizer.save_pretrained(tmp_path / "lora")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = lora("v_proj", modules_to_save=whole)
    expected = tune(model, config, tmp_path / "lora", save_embedding_layers=True)
    merged = assert_runs_and_merges(run, tmp_path, expected)
    assert merged.generation_config.eos_token_id == [2, len(tokenizer) - 1]
    source = attached(tmp_path / "base", tmp_path / "lora")[0]
    for each in (source.tokenizer(), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")):
        assert (each.chat_template, each.eos_token) == (tokenizer.chat_template, "<done>")
    options = ["--adapter", tmp_path / "lora", "--gguf-type=Q8_0", "--calibration=none"]
    assert run("quantize", tmp_path / "base", tmp_path / "m.gguf", *options)[0] == 0
    assert ModelSource("chat", str(tmp_path / "m.gguf"), {}).tokenizer().eos_token == "<done>"


def test_a_template_and_an_end_token_on_their_own(tmp_path):
    tune(base(tmp_path / "base"), lora("v_proj"), tmp_path / "lora")
    (tmp_path / "lora" / "chat_template.jinja").write_text("tuned", encoding="utf-8-sig")
    (tmp_path / "lora" / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    source, model = attached(tmp_path / "base", tmp_path / "lora")
    assert source.tokenizer().chat_template == "tuned"
    assert model.generation_config.eos_token_id == [2, 9]


def test_a_tokenizers_settings_as_older_releases_saved_them(tmp_path):
    tune(base(tmp_path / "base"), lora("v_proj"), tmp_path / "lora")
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    settings = tmp_path / "lora" / "tokenizer_config.json"
    settings.write_text(json.dumps({"chat_template": templates, "eos_token": {"content": "<s>"}}))
    source = ModelSource("chat", str(tmp_path / "base"), {}, adapter=str(tmp_path / "lora"))
    tokenizer = source.tokenizer()
    assert tokenizer.chat_template == {"default": "a", "tool_use": "b"}
    assert tokenizer.eos_token == "<s>"
    settings.write_text('{"eos_token": "<new>"}')
    with pytest.raises(bitlathe.CheckpointError, match="'<new>', which is not one of the model's"):
        source.tokenizer()


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("base/generation_config.json", "eos_token_id", ["2", "9"]),
        ("base/generation_config.json", "temperature", "0.7"),
        ("base/tokenizer_config.json", "model_max_length", "512"),
        ("lora/generation_config.json", "eos_token_id", "9"),
        ("lora/adapter_config.json", "lora_alpha", "16"),
        ("lora/adapter_config.json", "peft_type", "LORA."),
    ],
)
def test_a_mistyped_setting_is_named(run, tmp_path, file, key, value):
    tune(base(tmp_path / "base"), lora("v_proj"), tmp_path / "lora")
    (tmp_path / "lora" / "generation_config.json").write_text("{}")
    with json_in(tmp_path / file) as content:
        content[key] = value
    status, _, notes = run("generate", tmp_path / "base", "a", "--adapter", tmp_path / "lora")
    assert status == 1
    assert f"{tmp_path / file} has {key} {value!r}" in notes


def test_a_models_drafter_is_not_expected_to_be_tuned(run, tmp_path):
    published(tmp_path / "base")
    expected = tune(float_model("qwen3_5_text"), lora("up_proj"), tmp_path / "lora")
    assert hasattr(assert_runs_and_merges(run, tmp_path, expected), "mtp")


@pytest.mark.filterwarnings("ignore:only the language model")
def test_one_tuned_with_images_runs_on_the_language_model_alone(tmp_path):
    model = base(tmp_path / "base", "gemma3")
    bitlathe.save(model, tmp_path / "m.gguf", format="gguf", tokenizer=byte_level_tokenizer())
    expected = tune(model, lora("up_proj"), tmp_path / "lora")
    assert error(logits(attached(tmp_path / "m.gguf", tmp_path / "lora")[1]), expected) < ROUNDING


def test_a_checkpoint_in_a_repository(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        expected = tune(base(tmp_path / "base"), lora("v_proj"), hub.remote / "step-5")
        model = attached(tmp_path / "base", f"https://huggingface.co/{NAME}/tree/main/step-5")[1]
    assert error(logits(model), expected) < ROUNDING
