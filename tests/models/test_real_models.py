"""Trained models from the Hub still do their jobs. tests/docs has a Llama."""

import torch
import transformers as tf
from models.zoo import is_quantized

import bitlathe


def through_files(kind, name, folder, bits):
    model = kind.from_pretrained(name, quantization_config=bitlathe.BitlatheConfig(bits=bits))
    bitlathe.save(model, folder)
    model = bitlathe.load(folder)
    assert all(is_quantized(p) for p in model.parameters() if p.numel() > 10_000)
    return model, tf.AutoTokenizer.from_pretrained(folder)


def test_gpt2_predicts_as_it_did(tmp_path):
    name = "distilbert/distilgpt2"
    model, tokenizer = through_files(tf.AutoModelForCausalLM, name, tmp_path, 8)
    ids = tokenizer("The river runs through the old town and down to the sea.", return_tensors="pt")
    with torch.no_grad():
        found = model(**ids).logits.log_softmax(-1)
        expected = tf.AutoModelForCausalLM.from_pretrained(name)(**ids).logits.log_softmax(-1)
    assert (expected.exp() * (expected - found)).sum(-1).mean() < 0.05


def test_t5_translates(tmp_path):
    model, tokenizer = through_files(tf.AutoModelForSeq2SeqLM, "google-t5/t5-small", tmp_path, 6)
    ids = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    tokens = model.generate(**ids, max_new_tokens=10)[0]
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "Das Haus ist wunderbar."


def test_a_bert_in_sentence_transformers_embeds_as_it_did(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A cat sleeps on the sofa.", "Interest rates rose again."]
    expected = model.encode(texts, convert_to_tensor=True)
    report = bitlathe.quantize(model)
    found = model.encode(texts, convert_to_tensor=True)
    assert report.bytes_after < report.bytes_before / 5
    assert torch.cosine_similarity(found, expected).min() > 0.95
    model.save(str(tmp_path), create_model_card=False)
    reloaded = SentenceTransformer(str(tmp_path), device="cpu")
    assert torch.equal(reloaded.encode(texts, convert_to_tensor=True), found)
