"""Writing GGUF. The gguf package decodes the files, and llama.cpp's converter wrote the fixtures.

tests/peers runs such files in llama.cpp itself.
"""

import re
import warnings

import gguf
import numpy
import pytest
import torch
import transformers
from formats.helpers import FIXTURES, NAMES, error, json_in, logits
from formats.makers.common import rope
from formats.tiny_models import (
    LLAMA_3,
    YARN,
    byte_level_tokenizer,
    float_model,
    sentencepiece_tokenizer,
)
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

import bitlathe
from bitlathe._formats.gguf.tokenizer import read_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:saving with no tokenizer")
WITHOUT_A_TYPE = {"gguf-fp8", "gguf-nvfp4", "gguf-q2"}
"""The gguf package has no such types, or we write none."""
ARRANGED_OTHERWISE = r"gate_up_exps|attn_qkv_gate|ssm_beta_alpha|rope_"
"""llama.cpp takes these in two forms."""


def tensors_of(*paths):
    return {tensor.name: tensor for path in paths for tensor in gguf.GGUFReader(path).tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def keys_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def saved(model, folder, **options):
    bitlathe.save(model, folder / "model.gguf", format="gguf", **options)
    return folder / "model.gguf"


@pytest.mark.parametrize("name", sorted({n for n in NAMES if "gguf" in n} - WITHOUT_A_TYPE))
def test_a_file_of_llama_cpps_is_written_back(name, tmp_path):
    files = sorted((FIXTURES / name).glob("*.gguf"))
    model = bitlathe.load(files[0], exact=True)
    path = saved(model, tmp_path)
    ours, theirs = tensors_of(path), tensors_of(*files)
    for key in theirs:
        if not re.search(ARRANGED_OTHERWISE, key):
            torch.testing.assert_close(values(ours[key]), values(theirs[key]), rtol=1e-6, atol=2e-7)
    again = bitlathe.load(path, exact=True)
    assert error(logits(again), logits(model)) < 1e-5
    assert read_tokenizer(path).get_vocab() == read_tokenizer(files[0]).get_vocab()


TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS"]
TYPES += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_holds_the_weights_exactly(kind, tmp_path):
    model = float_model(hidden_size=512, intermediate_size=32, vocab_size=64)
    bitlathe.quantize(model, format="gguf", gguf_type=kind)
    path = saved(model, tmp_path)
    tensors, state = tensors_of(path), dict(bitlathe.load(path).named_parameters())
    assert tensors["blk.0.ffn_up.weight"].tensor_type.name == kind
    mlp = model.model.layers[0].mlp
    for name, layer in [("blk.0.ffn_up", mlp.up_proj), ("output", model.lm_head)]:
        assert torch.equal(values(tensors[f"{name}.weight"]), layer.weight.dequantize())
    for name, parameter in model.named_parameters():
        assert torch.equal(state[name].dequantize(), parameter.dequantize()), name
    assert gguf.LlamaFileType(keys_of(path)["general.file_type"]).name.startswith(f"MOSTLY_{kind}")


def test_our_folder_remembers_its_mix_of_types(tmp_path):
    model = float_model(hidden_size=256, intermediate_size=256, vocab_size=64)
    bitlathe.quantize(model, format="gguf", gguf_type="Q3_K_L")
    bitlathe.save(model, tmp_path / "ours")
    path = saved(bitlathe.load(tmp_path / "ours"), tmp_path)
    assert keys_of(path)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q3_K_L


@pytest.mark.parametrize(("bits", "kind"), [(2, "Q4_1"), (4, "Q4_1"), (5, "Q5_1")])
def test_our_own_weights_are_widened(bits, kind, tmp_path):
    model = float_model().bfloat16()
    bitlathe.quantize(model, bits=bits, group_size=64, skip=["lm_head", "*embed*", "*.down_proj"])
    tensors = tensors_of(saved(model, tmp_path))
    types = [tensors[name].tensor_type.name for name in ("blk.0.ffn_up.weight", "output.weight")]
    assert types == [kind, "BF16"]
    weight = model.model.layers[0].mlp.up_proj.weight.quantized
    assert torch.equal(values(tensors["blk.0.ffn_up.weight"]), weight.dequantize())
    assert torch.equal(values(tensors["output.weight"]), model.lm_head.weight.float())


@pytest.mark.parametrize("name", ["gemma4_text experts", "qwen3_5_moe_text", "gpt_oss"])
def test_a_mix_fits_families_with_layers_of_several_kinds(name, tmp_path):
    model = float_model(name, hidden_size=256)
    bitlathe.quantize(model, format="gguf", exact=True)
    assert error(logits(bitlathe.load(saved(model, tmp_path), exact=True)), logits(model)) < 1e-5


def test_only_the_language_model_is_written(tmp_path):
    model = float_model("qwen3_vl")
    with pytest.warns(UserWarning, match="only the language model .* such as model.visual"):
        path = saved(model, tmp_path)
    assert error(logits(bitlathe.load(path)), logits(model)) < 1e-5


def test_llama_3s_frequencies_are_transformers_own(tmp_path):
    model, plain = float_model("llama llama3"), float_model("qwen3_moe")
    divisors = values(tensors_of(saved(model, tmp_path))["rope_freqs.weight"])
    frequencies = [each.model.rotary_emb.inv_freq for each in (plain, model)]
    numpy.testing.assert_allclose(divisors, frequencies[0] / frequencies[1], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "changes", "settings", "message"),
    [
        ("llama", {}, {"group_size": 32}, "embed_tokens.weight has 6 bits.*format='gguf'"),
        ("llama", {}, {"group_size": 16, "head_bits": 4}, "group_size=16.*gguf_type"),
        ("llama", {"hidden_size": 256}, {"group_size": 32, "scale_bits": 8}, "has no type"),
        ("llama", {"hidden_act": "relu"}, None, "hidden_act='relu'.*only 'silu'"),
        ("qwen3", rope("llama3", **LLAMA_3), None, "rope_type='llama3'"),
        ("qwen3", rope("yarn", **YARN, truncate=False), None, "truncate=False"),
        ("qwen3_moe", {"norm_topk_prob": False}, None, "norm_topk_prob=False"),
        ("gemma2", {"query_pre_attn_scalar": 5}, None, "query_pre_attn_scalar=5"),
    ],
)
def test_what_cannot_be_exact_is_refused_first(name, changes, settings, message, tmp_path):
    model = float_model(name, **changes)
    if settings:
        bitlathe.quantize(model, **settings)
    with pytest.raises(ValueError, match=message):
        saved(model, tmp_path / "new")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "changes", "context"),
    [
        ("mistral", {"sliding_window": 5}, 5),
        ("mixtral", {"sliding_window": 5}, 5),
        ("phi3", {"sliding_window": 5}, 5),
        ("phi3", {}, 256),
    ],
)
def test_the_context_ends_where_llama_cpp_would_differ(name, changes, context, tmp_path):
    """The file still states the window, and we apply it."""
    model = float_model(name, **changes)
    with pytest.warns(UserWarning, match=f"the context is declared as {context} tokens"):
        path = saved(model, tmp_path, tokenizer=byte_level_tokenizer())
    assert [it for key, it in keys_of(path).items() if key.endswith(".context_length")] == [context]
    again = bitlathe.load(path)
    assert type(again) is type(model)
    assert error(logits(again), logits(model)) < 1e-5


@pytest.mark.filterwarnings("ignore:the file states YaRN")
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_yarn_without_truncation_keeps_its_frequencies(name, tmp_path):
    model = float_model(name, **rope("yarn", **YARN, truncate=False))
    cut = float_model(name, **rope("yarn", **YARN, truncate=True))
    assert error(logits(cut), logits(model)) > 1e-3
    assert error(logits(bitlathe.load(saved(model, tmp_path))), logits(model)) < 1e-5


def test_settings_for_sampling_and_every_template_go_both_ways(tmp_path):
    model, tokenizer = float_model(), byte_level_tokenizer()
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    settings |= {"do_sample": True, "min_p": 0.01, "suppress_tokens": [5, 7]}
    model.generation_config.update(**settings)
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    keys = keys_of(path := saved(model, tmp_path, tokenizer=tokenizer))
    assert keys["general.sampling.temp"] == pytest.approx(0.6)
    assert keys["general.sampling.top_k"] == 20
    assert keys["tokenizer.ggml.suppress_tokens"] == [5, 7]
    assert keys["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert vars(bitlathe.load(path).generation_config).items() >= settings.items()
    assert read_tokenizer(path).chat_template == tokenizer.chat_template


def test_phi_4_is_not_named_so_that_llama_cpp_looks_up_tokens_it_lacks(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True, special=True)])
    model = float_model("phi3", **rope("default"))
    assert "general.name" not in keys_of(saved(model, tmp_path, tokenizer=tokenizer))


def test_a_tensor_without_a_place_is_named(tmp_path):
    model = float_model()
    model.value_head = torch.nn.Linear(64, 1)
    with pytest.raises(ValueError, match=r"no place for value_head\.weight"):
        saved(model, tmp_path)


LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXTS = ["the quick brown fox's", "12345 and  two\n\nlines", "é🦙</s>"]


def split_by(pattern, **options):
    return byte_level_tokenizer(pre_tokenizers.Split(Regex(pattern), "isolated"), **options)


def with_single_digits():
    tokenizer = byte_level_tokenizer()
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


TOKENIZERS = {
    "gpt-2": byte_level_tokenizer,
    "smollm": with_single_digits,
    "llama-bpe": lambda: split_by(LLAMA_3_WORDS, ignore_merges=True),
    "dbrx": lambda: split_by(LLAMA_3_WORDS),
    "qwen2": lambda: split_by(LLAMA_3_WORDS.replace("{1,3}", "")),
    "default": sentencepiece_tokenizer,
}


@pytest.mark.parametrize("pre", TOKENIZERS)
def test_the_tokenizer_goes_with_the_model(pre, tmp_path):
    model, tokenizer = float_model(vocab_size=330, eos_token_id=[2, 7]), TOKENIZERS[pre]()
    path = saved(model, tmp_path, tokenizer=tokenizer)
    keys, again = keys_of(path), read_tokenizer(path)
    assert keys["tokenizer.ggml.pre"] == pre
    assert len(keys["tokenizer.ggml.tokens"]) == 330
    assert [keys[f"tokenizer.ggml.{end}_token_id"] for end in ("eos", "eot")] == [2, 7]
    assert keys.get("tokenizer.chat_template") == tokenizer.chat_template
    assert [again.encode(text) for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]


def test_a_tokenizer_that_adds_no_space_after_a_control_token(tmp_path):
    """As Mistral's. Its tokens come back, though llama.cpp itself does not yet obey the key."""
    tokenizer, texts = sentencepiece_tokenizer(), ["a</s>a a", "</s> a", " a"]
    path = saved(float_model(vocab_size=330), tmp_path, tokenizer=tokenizer)
    assert keys_of(path)["tokenizer.ggml.metaspace.prepend_scheme"] == "first"
    assert list(map(read_tokenizer(path).encode, texts)) == list(map(tokenizer.encode, texts))


def test_the_models_own_tokenizer_splits_text_as_its_file_says(tmp_path):
    """transformers' GPT2Tokenizer does not, and SmolLM2 names that class."""
    float_model().save_pretrained(tmp_path)
    with_single_digits().save_pretrained(tmp_path)
    with json_in(tmp_path / "tokenizer_config.json") as config:
        config["tokenizer_class"] = "GPT2Tokenizer"
    keys = keys_of(saved(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path))
    assert keys["tokenizer.ggml.pre"] == "smollm"


def test_a_folder_that_is_named_like_a_file_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="will be a folder.*pass format='gguf'"):
        bitlathe.save(float_model(), tmp_path / "model.gguf")
    assert (tmp_path / "model.gguf" / "model.safetensors").is_file()


def test_a_tokenizer_that_llama_cpp_would_run_differently_is_refused(tmp_path):
    lower = byte_level_tokenizer()
    lower.backend_tokenizer.normalizer = normalizers.Lowercase()
    words = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    cases = {
        "normalizes text": lower,
        "splits text like none of": split_by(r"\w"),
        "only BPE": transformers.PreTrainedTokenizerFast(tokenizer_object=words),
        "and the model only 64": byte_level_tokenizer(),
    }
    model = float_model(vocab_size=64)
    for message, tokenizer in cases.items():
        with pytest.raises(ValueError, match=message):
            saved(model, tmp_path, tokenizer=tokenizer)
    assert list(tmp_path.iterdir()) == []


def test_the_users_file_is_kept_and_ours_is_replaced(tmp_path):
    model, tokenizer, path = float_model(), byte_level_tokenizer(), tmp_path / "model.gguf"
    path.write_bytes(theirs := (FIXTURES / "gguf-llama" / "model.gguf").read_bytes())
    path.chmod(0o600)
    mode = path.stat().st_mode
    with pytest.warns(UserWarning, match="moved files that bitlathe did not write"):
        saved(model, tmp_path, tokenizer=tokenizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        saved(model, tmp_path, tokenizer=tokenizer)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["before-bitlathe-1", "model.gguf"]
    assert (tmp_path / "before-bitlathe-1" / "model.gguf").read_bytes() == theirs
    assert path.stat().st_mode == mode
    with pytest.raises(IsADirectoryError, match="name a file"):
        bitlathe.save(model, tmp_path, format="gguf")


@pytest.mark.parametrize("edit", ["a key", "a weight"])
def test_our_file_is_the_users_once_it_is_edited(edit, tmp_path):
    path = saved(float_model(), tmp_path)
    reader = gguf.GGUFReader(path, "r+")
    field = reader.fields["llama.context_length"]
    (field.parts[field.data[0]] if edit == "a key" else reader.tensors[-1].data)[0] += 1
    reader.data.flush()
    del reader, field
    edited = path.read_bytes()
    with pytest.warns(UserWarning, match="moved files that bitlathe did not write"):
        saved(float_model(), tmp_path, tokenizer=byte_level_tokenizer())
    assert (tmp_path / "before-bitlathe-1" / "model.gguf").read_bytes() == edited


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = saved(float_model(), tmp_path)
    before = path.read_bytes()

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(gguf.GGUFWriter, "write_ti_data_to_file", interrupt)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            saved(float_model("qwen3"), folder)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before
