"""Other libraries' models stay what they are: sentence-transformers', diffusers' and PEFT's."""

import copy

import diffusers
import peft
import pytest
import torch
import transformers as tf
from cli.conftest import run  # noqa: F401
from cli.test_commands import save_with_tokenizer
from models.zoo import IDS, SMALL, TEXT, is_quantized, llama, logits
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from weights.oracle import error

import bitlathe

TEXTS = ["[red1] [red2] [red3]", "[red40] bot: [red7] [red9] [red11]"]


@pytest.fixture
def command(run):  # noqa: F811
    return run


@pytest.fixture
def embedder(tmp_path):
    """It pools by the first token, which is not the default, and has a layer of its own."""
    bert = tf.BertModel(tf.BertConfig(**SMALL, vocab_size=96, num_attention_heads=2))
    encoder = modules.Transformer(str(save_with_tokenizer(bert, tmp_path / "bert")))
    encoder.tokenizer.pad_token = "</s>"
    parts = [encoder, modules.Pooling(64, "cls"), modules.Dense(64, 24), modules.Normalize()]
    model = SentenceTransformer(modules=parts, prompts={"query": "user: "}, device="cpu")
    model.save(str(tmp_path / "float"), create_model_card=False)
    return model


def embeddings(model):
    return model.encode(TEXTS, prompt_name="query", convert_to_tensor=True)


def test_the_command_keeps_an_embedders_modules(command, embedder, tmp_path):
    assert command("quantize", tmp_path / "float", tmp_path / "out", "--bits=8")[0] == 0
    loaded = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert sum(map(is_quantized, loaded.parameters())) == 10
    assert error(embeddings(loaded), embeddings(embedder)) < 0.02


def test_an_embedder_is_calibrated_saved_and_loaded_as_itself(embedder, tmp_path):
    empty = copy.deepcopy(embedder)
    report = bitlathe.quantize(embedder, calibration=[(embedder.preprocess(TEXTS),)])
    assert "2.linear" in report.skipped
    bitlathe.save(embedder, out := tmp_path / "out")
    for loaded in (SentenceTransformer(str(out), device="cpu"), bitlathe.load(out, into=empty)):
        assert torch.equal(embeddings(loaded), embeddings(embedder))


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [32], "layers_per_block": 1, "cross_attention_dim": 32}
    model = diffusers.UNet2DConditionModel(**blocks, **sizes).eval()
    return model, (torch.randn(1, 4, 8, 8), torch.tensor([3]), torch.randn(1, 5, 32))


def dit():  # its table of positions is in no file
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 8}
    model = diffusers.DiTTransformer2DModel(**sizes).eval()
    return model, (torch.randn(1, 4, 8, 8), torch.tensor([3]), torch.tensor([7]))


@pytest.mark.parametrize("make", [unet, dit])
@torch.no_grad()
def test_a_diffusers_model_is_rebuilt(command, tmp_path, make):
    model, inputs = make()
    model.save_pretrained(tmp_path / "float")
    bitlathe.quantize(model)
    bitlathe.save(model, tmp_path / "python")
    assert command("quantize", tmp_path / "float", tmp_path / "command", "--bits=4")[0] == 0
    for name in ("python", "command"):
        loaded = bitlathe.load(tmp_path / name)
        assert type(loaded) is type(model)
        assert torch.equal(loaded(*inputs).sample, model(*inputs).sample)
        with pytest.raises(ValueError, match=r"use bitlathe\.save"):
            loaded.save_pretrained(tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    bitlathe.dequantize(loaded)
    loaded.save_pretrained(tmp_path / "floats again")


def train(model, folder, labels, **options):
    """Two steps under Trainer, with a checkpoint after each."""
    arguments = tf.TrainingArguments(
        folder, max_steps=2, save_steps=1, learning_rate=1e-2, report_to=[], use_cpu=True
    )
    data = [{"input_ids": ids, "labels": label} for ids, label in zip(IDS, labels, strict=True)]
    tf.Trainer(model, arguments, train_dataset=data).train(**options)
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "options", "labels"),
    [
        (tf.LlamaForCausalLM, {"modules_to_save": ["lm_head"]}, IDS),
        (tf.LlamaForSequenceClassification, {"task_type": "SEQ_CLS"}, [0, 1]),
    ],
)
def test_a_trained_head_loads_again_and_resumes(tmp_path, kind, options, labels):
    bitlathe.quantize(base := kind(tf.LlamaConfig(**TEXT)))
    bitlathe.save(base, tmp_path / "base")

    def fresh():
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], **options)
        return peft.get_peft_model(bitlathe.load(tmp_path / "base"), config)

    model = train(fresh(), tmp_path / "run", labels)
    assert error(logits(model), logits(base.eval())) > 0.01
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(bitlathe.load(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(logits(loaded), logits(model))
    step = str(tmp_path / "run" / "checkpoint-1")
    resumed = train(fresh(), tmp_path / "again", labels, resume_from_checkpoint=step)
    assert error(logits(resumed), logits(model)) < 1e-4


def test_trainer_warns_when_only_the_norms_would_train(tmp_path):
    bitlathe.quantize(model := llama())
    with pytest.warns(UserWarning, match="has no adapter"):
        tf.Trainer(model, tf.TrainingArguments(tmp_path, report_to=[], use_cpu=True))


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("is_float", [True, False])
def test_the_command_merges_an_adapter(command, tmp_path, is_float):
    model, out = llama(), tmp_path / "out"
    if not is_float:
        bitlathe.quantize(model)
    base = save_with_tokenizer(model, tmp_path / "base")
    with_lora(copy.deepcopy(model)).save_pretrained(adapter := tmp_path / "adapter")
    assert "give this as --adapter" in command("quantize", adapter, out)[2]
    assert command("quantize", base, out, "--adapter", adapter, "--calibration=none")[0] == 0
    expected = with_lora(model).merge_and_unload()
    if is_float:
        bitlathe.quantize(expected)
    assert torch.equal(logits(bitlathe.load(out)), logits(expected))


def test_a_model_with_its_adapter_is_saved_whole(tmp_path):
    bitlathe.quantize(base := llama())
    bitlathe.save(model := with_lora(base), tmp_path)
    assert torch.equal(logits(bitlathe.load(tmp_path, into=with_lora(llama()))), logits(model))
    with pytest.raises(bitlathe.CheckpointError, match="into="):
        bitlathe.load(tmp_path)
