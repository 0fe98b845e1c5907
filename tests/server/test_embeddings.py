"""Embeddings are those that sentence-transformers gives for the same folder."""

import json

import openai
import pytest
import torch
import transformers as tf
from models.zoo import SMALL
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from server.running import serving
from text.chat_model import VOCABULARY, make_tokenizer

import bitlathe
from bitlathe._chat.embedding import embed
from bitlathe._checkpoint.names import locate
from bitlathe._server.pooling import read_pooling

TEXTS = ["A short one.", "A rather longer text, so that the others are padded.", "é"]


def save(folder, mode, *others):
    torch.manual_seed(0)
    config = tf.BertConfig(
        **SMALL, vocab_size=VOCABULARY, num_attention_heads=2, initializer_range=0.2
    )
    tf.BertModel(config).save_pretrained(folder / "encoder")
    tokenizer = make_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<|endoftext|>", None
    tokenizer.save_pretrained(folder / "encoder")
    encoder = modules.Transformer(str(folder / "encoder"), max_seq_length=64)
    model = SentenceTransformer(modules=[encoder, modules.Pooling(64, mode), *others], device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    return model


def pooled(folder):
    steps = read_pooling(locate(folder)).steps
    model = tf.AutoModel.from_pretrained(folder)
    return torch.stack(embed(model, steps, [list(text.encode()) for text in TEXTS]))


def test_every_pooling_and_a_dense_layer(tmp_path):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    model = save(tmp_path, modes, modules.Dense(6 * 64, 16))
    expected = model.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(pooled(tmp_path / "model"), expected)


def test_older_files_and_folders_with_none(tmp_path):
    mean = save(tmp_path, "mean").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(pooled(tmp_path / "encoder"), mean)
    switches = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    old = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False, **switches}
    (tmp_path / "model/1_Pooling/config.json").write_text(json.dumps(old))
    model = SentenceTransformer(str(tmp_path / "model"), device="cpu")
    expected = model.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(pooled(tmp_path / "model"), expected)


def test_a_module_that_cannot_be_run_is_refused(tmp_path):
    save(tmp_path, "mean", modules.LayerNorm(64))
    with pytest.raises(bitlathe.CheckpointError, match="a LayerNorm in '2_LayerNorm'"):
        read_pooling(locate(tmp_path / "model"))


def test_the_openai_client(tmp_path):
    model = save(tmp_path, "cls", modules.Normalize())
    bitlathe.quantize(model[0].auto_model, bits=8, exact=True)
    expected = model.encode(TEXTS, convert_to_tensor=True)
    with serving(tmp_path / "model", tmp_path / "log", "--bits=8", "--exact") as server:

        def vectors(texts, **options):
            answer = server.client.embeddings.create(model="model", input=texts, **options)
            return torch.tensor([entry.embedding for entry in answer.data])

        torch.testing.assert_close(vectors(TEXTS * 40), expected.repeat(40, 1))
        torch.testing.assert_close(
            vectors(list("é".encode()), encoding_format="float"), expected[2:]
        )
        shortened = torch.nn.functional.normalize(expected[:1, :8])
        torch.testing.assert_close(vectors(TEXTS[0], dimensions=8), shortened)
        assert vectors("a" * 64).shape == (1, 64)
        long = "A text that goes on and on. " * 9
        cut = vectors([long], extra_body={"truncate": True})
        torch.testing.assert_close(cut, model.encode([long], convert_to_tensor=True))
        for texts, options, message in [
            (["a", "a" * 65], {}, "input 1 has 65 tokens"),
            ("", {}, "is empty"),
            ("a", {"dimensions": 65}, "64 at most"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                vectors(texts, **options)
        with pytest.raises(openai.BadRequestError, match="only /v1/embeddings"):
            server.client.completions.create(model="model", prompt="a")


def test_an_input_past_robertas_last_position_is_refused(tmp_path):
    sizes = {"vocab_size": VOCABULARY, "num_attention_heads": 2, "max_position_embeddings": 34}
    tf.RobertaModel(tf.RobertaConfig(**SMALL, **sizes)).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    with serving(tmp_path, tmp_path / "log") as server:
        assert server.request("/v1/embeddings", {"input": "a" * 32})[0] == 200
        status, answer = server.request("/v1/embeddings", {"input": "a" * 33})
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
