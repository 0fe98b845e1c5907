"""Writes fixtures/ with each format's own tool, from tiny models with seeded random weights.

    pip install auto-round compressed-tensors "mlx[cpu]" mlx-lm llama-cpp-python sentencepiece
    python tests/formats/make_fixtures.py LLAMA_CPP_SOURCE [NAME...]

The tests do not run this. Beside each checkpoint, expected.npz holds the logits for TOKENS and
every third row of each quantized weight, both as the tool computes them. It imports no bitlathe.
"""

import copy
import ctypes
import io
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy
import torch
import transformers
from safetensors.torch import load_file

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = [1, 17, 40, 5, 63, 22, 9, 31]
TEXTS = ["The quick brown fox", " leading space", "12345 and  two\n\nlines", "é🦙", "<s>a</s> b"]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}
QWEN_EXPERTS = EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}


def float_model(family, folder, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        # Large enough that attention is sharp, so that a wrong order of rows shows.
        spread = 1.3 / parameter.shape[-1] ** 0.5
        parameter.data.normal_(*((1, 0.2) if "norm" in name else (0, spread)))
    model.half().save_pretrained(folder)
    write_tokenizer(folder)
    return model.float()


def write_tokenizer(folder):
    import sentencepiece

    text = "the quick brown fox jumps over a lazy dog and two lines of leading space 12345"
    words = text.split()
    lines = [" ".join(words[i:] + words[: i // 2]) for i in range(len(words))]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=320,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def keep(written, out):
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(next(written.rglob(name)), out / name)


def expect(out, logits, weights):
    rows = {name: numpy.asarray(w)[..., ::3, :].astype("float16") for name, w in weights.items()}
    numpy.savez_compressed(out / "expected.npz", logits=numpy.asarray(logits), **rows)


def auto_round(work, out, format, family="llama", sizes=None, **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    model = float_model(family, work / "float", **sizes or {})
    options |= {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False}
    AutoRound(str(work / "float"), device_map="cpu", **options).quantize_and_save(
        str(work / "out"), format=format
    )
    keep(work / "out", out)
    if format == "llm_compressor":
        return decompress(out)
    tensors, weights = load_file(out / "model.safetensors"), {}
    packing = json.loads((out / "config.json").read_text())["quantization_config"]
    is_v1 = "auto_gptq" in packing.get("packing_format", format)
    for layer in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        parts = {key: tensors[f"{layer}.{key}"] for key in ("qweight", "qzeros", "scales")}
        parts["scales"] = parts["scales"].float()
        n, k = model.get_submodule(layer).weight.shape
        own = options | options.get("layer_config", {}).get(layer.rpartition(".")[2], {})
        if format == "auto_awq":
            weight = dequantize_gemm(**parts, bits=4, group_size=own["group_size"])
        else:
            kind = (qlinear_torch_zp if is_v1 else qlinear_torch).QuantLinear
            linear = kind(own["bits"], own["group_size"], k, n, False)
            linear.load_state_dict(parts, assign=True)
            weight = linear(torch.eye(k))
        weights[f"{layer}.weight"] = weight.T
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return expect(out, model(torch.tensor([TOKENS])).logits[0].detach(), weights)


def compressed_tensors(work, out, groups, format="pack-quantized"):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = float_model("llama", work / "float")
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            blocks = module.weight.data.reshape(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = scale, zero
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(work / "out")
    compressor.update_config(work / "out")
    keep(work / "out", out)
    decompress(out)


def decompress(out):
    """By the library alone, since transformers takes one group's settings for all."""
    from compressed_tensors import ModelCompressor, quantization

    config = transformers.AutoConfig.from_pretrained(out)
    settings = quantization.QuantizationConfig.model_validate(
        vars(config).pop("quantization_config")
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    compressor = ModelCompressor(quantization_config=settings)
    quantization.apply_quantization_config(model, settings)
    compressor.compress_model(model)
    tensors = load_file(out / "model.safetensors")
    model.load_state_dict(tensors)
    compressor.decompress_model(model)
    names = [name.removesuffix("_scale") for name in tensors if name.endswith("weight_scale")]
    logits = model(torch.tensor([TOKENS])).logits[0].detach()
    expect(out, logits, {name: model.get_parameter(name).detach() for name in names})


def mlx(work, out, family, sizes, own):
    import mlx.core as mx
    from mlx_lm import convert
    from mlx_lm.utils import load_model

    float_model(family, work / "float", **sizes)
    path = work / "float" / "config.json"
    config = json.loads(path.read_text())
    config |= {"rope_theta": config["rope_parameters"]["rope_theta"], "num_experts": 3}
    path.write_text(json.dumps(config))
    convert(
        str(work / "float"),
        str(work / "out"),
        quantize=True,
        q_group_size=32,
        dtype="bfloat16" if own else "float16",
        quant_predicate=lambda path, _: copy.copy(own.get(path.rpartition(".")[2], True)),
    )
    keep(work / "out", out)
    model, _ = load_model(out)
    model.set_dtype(mx.float32)
    weights = {
        f"{name}.weight": mx.dequantize(m.weight, m.scales, m.biases, m.group_size, m.bits)
        for name, m in model.named_modules()
        if "scales" in m and "switch_mlp" not in name
    }
    expect(out, model(mx.array([TOKENS]))[0], weights)


def convert_to_gguf(folder, path, split):
    sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1], "gguf-py"))]
    import conversion
    from gguf import LlamaFileType

    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    kind = conversion.get_model_class(architecture)
    converter = kind(folder, LlamaFileType.MOSTLY_F16, path, split_max_tensors=8 * split)
    if architecture == "Qwen3MoeForCausalLM":  # it would take only a vocabulary that it knows
        converter.set_vocab = converter._set_vocab_sentencepiece
    converter.write()


def gguf(work, out, family, sizes, preset, types=None, split=False):
    """llama.cpp converts, quantizes, runs and tokenizes. The tests dequantize with `gguf`."""
    float_model(family, work / "float", **{"vocab_size": 320, "tie_word_embeddings": True} | sizes)
    convert_to_gguf(work / "float", work / "model.gguf", split)
    import llama_cpp
    from gguf import GGMLQuantizationType

    pairs = [(key.encode(), GGMLQuantizationType[kind]) for key, kind in (types or {}).items()]
    overrides = (llama_cpp.llama_model_tensor_override * (len(pairs) + 1))(*pairs)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{preset}")
    settings.keep_split, settings.tt_overrides = split, overrides
    source, target = min(work.glob("*.gguf")), out / ("model" if split else "model.gguf")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))
    model = llama_cpp.Llama(str(min(out.glob("*.gguf"))), n_ctx=64, logits_all=True, verbose=False)
    model.eval(TOKENS)
    expect(out, model.scores[: len(TOKENS)], {})
    if types:
        tokens = {text: model.tokenize(text.encode(), special=True) for text in TEXTS}
        (out / "tokens.json").write_text(json.dumps(tokens) + "\n")


def group(targets, **weights):
    return {"targets": targets, "weights": weights}


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **values}}


WIDTHS = {"q_proj": {"bits": 2}, "k_proj": {"bits": 3}, "o_proj": {"bits": 8, "group_size": 64}}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROUND = partial(auto_round, bits=4, group_size=32)
RECIPES = {
    "gptq": partial(ROUND, format="auto_gptq", sym=False, layer_config=WIDTHS),
    "auto-round": partial(ROUND, format="auto_round", sym=False, layer_config=WIDTHS),
    "awq": partial(ROUND, format="auto_awq", family="qwen2", sym=False),
    "compressed-auto-round": partial(ROUND, format="llm_compressor", sym=True),
    "compressed-packed": partial(
        compressed_tensors,
        groups={
            "a": group(["Linear"], num_bits=4, group_size=32, symmetric=False),
            "b": group(["re:.*[qk]_proj"], num_bits=3, group_size=16, symmetric=False),
            "c": group(["re:.*down_proj"], num_bits=8, strategy="channel"),
            "d": group(["re:.*up_proj"], num_bits=6, group_size=64),
        },
    ),
    "compressed-int8": partial(
        compressed_tensors,
        format="int-quantized",
        groups={
            "a": group(["Linear"], num_bits=8, strategy="channel"),
            "b": group(["re:.*v_proj"], num_bits=8, strategy="tensor"),
            "c": group(["re:.*o_proj"], num_bits=4, group_size=32, symmetric=False),
        },
    ),
    "mlx": partial(
        mlx,
        family="llama",
        sizes={"tie_word_embeddings": True},
        own={
            "q_proj": {"bits": 2, "group_size": 32},
            "k_proj": {"bits": 3, "group_size": 32},
            "o_proj": {"bits": 5, "group_size": 64},
            "down_proj": {"bits": 6, "group_size": 32},
            "embed_tokens": {"bits": 8, "group_size": 64},
            "v_proj": False,
        },
    ),
    "mlx-experts": partial(mlx, family="qwen3_moe", sizes=QWEN_EXPERTS, own={}),
    "gguf-llama": partial(
        gguf,
        family="llama",
        sizes={
            "hidden_size": 256,
            "intermediate_size": 32,
            "num_attention_heads": 8,
            "head_dim": 8,
        },
        preset="Q4_K_M",
        types={
            "token_embd": "Q2_K",
            "attn_q": "Q4_K",
            "attn_k": "Q5_K",
            "attn_v": "Q6_K",
            "ffn_gate": "Q3_K",
            "attn_output": "Q5_1",
            "ffn_down": "Q4_1",
        },
    ),
    "gguf-llama3": partial(
        gguf,
        family="llama",
        sizes=rope("llama3", **LLAMA_3, original_max_position_embeddings=8192)
        | {"max_position_embeddings": 16384},
        preset="Q8_0",
    ),
    "gguf-short-rope": partial(
        gguf,
        family="llama",
        sizes=rope("llama3", **LLAMA_3, original_max_position_embeddings=16)
        | {"attention_bias": True},
        preset="Q5_1",
    ),
    "gguf-mistral-split": partial(
        gguf, family="mistral", sizes={"tie_word_embeddings": False}, preset="Q4_0", split=True
    ),
    "gguf-mixtral": partial(gguf, family="mixtral", sizes=EXPERTS, preset="Q8_0"),
    "gguf-qwen2": partial(
        gguf,
        family="qwen2",
        sizes=rope("yarn", factor=4.0, original_max_position_embeddings=32),
        preset="Q5_0",
    ),
    "gguf-qwen3": partial(
        gguf, family="qwen3", sizes={"head_dim": 32} | rope("linear", factor=2.0), preset="Q4_1"
    ),
    "gguf-qwen3-experts": partial(gguf, family="qwen3_moe", sizes=QWEN_EXPERTS, preset="Q4_0"),
}

if __name__ == "__main__":
    for name in sys.argv[2:] or RECIPES:
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        (FIXTURES / name).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as work:
            RECIPES[name](Path(work), FIXTURES / name)
