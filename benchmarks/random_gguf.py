"""GGUF files in the shapes of today's models, with random weights.

llama.cpp chooses each tensor's type and quantizes a pool of blocks, from which the tensors are cut.
So a file of many gigabytes takes seconds, and little memory.
"""

from __future__ import annotations

import ctypes
import math
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from llama_cpp._ggml import libggml
from numpy.typing import NDArray
from random_llama import cache_folder
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from bitlathe._formats.writers.gguf import writer

_POOL = 1 << 21
_QWEN = {"vocab_size": 248320, "head_dim": 256, "num_key_value_heads": 2}
_QWEN |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN_ROPE = {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}


class Shape(NamedTuple):
    title: str
    model_type: str
    layers: int
    """The real model's."""
    settings: Callable[[int], dict[str, Any]]
    """For a number of layers."""


def _qwen(layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}
    return (
        _QWEN
        | sizes
        | {
            "linear_num_value_heads": 16,
            "rope_parameters": dict(_QWEN_ROPE),
            "tie_word_embeddings": True,
        }
    )


def _qwen_experts(layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "linear_num_value_heads": 32}
    sizes |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    return (
        _QWEN
        | sizes
        | {"shared_expert_intermediate_size": 512, "rope_parameters": dict(_QWEN_ROPE)}
    )


def _gemma(layers: int) -> dict[str, Any]:
    return {
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "layer_types": [
            "sliding_attention" if (i + 1) % 5 else "full_attention" for i in range(layers)
        ],
        "num_kv_shared_layers": layers * 4 // 7 // 5 * 5,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    }


def _lfm2(layers: int) -> dict[str, Any]:
    return {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "block_auto_adjust_ff_dim": False,
        "full_attn_idxs": [index for index in (2, 5, 8, 10, 12, 14) if index < layers],
    }


SHAPES = {
    "qwen3.5": Shape("Qwen3.5-0.8B", "qwen3_5_text", 24, _qwen),
    "qwen3.5-moe": Shape("Qwen3.5-35B-A3B", "qwen3_5_moe_text", 40, _qwen_experts),
    "gemma4": Shape("Gemma 4 E2B", "gemma4_text", 35, _gemma),
    "gpt-oss": Shape("gpt-oss-20b", "gpt_oss", 24, lambda layers: {"num_local_experts": 32}),
    "lfm2": Shape("LFM2-1.2B", "lfm2", 16, _lfm2),
}


def random_gguf(name: str, layers: int, mix: str) -> Path:
    """The file is kept in BITLATHE_CACHE or ~/.cache/bitlathe."""
    path = cache_folder() / f"random-{name}-{layers}-layers-{mix}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    shape, ids = SHAPES[name], {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = shape.settings(layers) | ids
    config = AutoConfig.for_model(shape.model_type, num_hidden_layers=layers, **settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    plan = writer.plan(model, _tokenizer(config.vocab_size), mix)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        made = Path(folder, "made.gguf")
        types = {key: kind for key, (_, kind) in plan.tensors.items()}
        _write(plan, types, made, has_data=False)
        command = ["llama-quantize", "--dry-run", str(made), mix]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        chosen = re.findall(r"\] (\S+) .* MiB \((\w+)\)", report)
        _write(plan, types | {key: kind.upper() for key, kind in chosen}, made, has_data=True)
        made.replace(path)
    return path


def _tokenizer(size: int) -> Any:
    """Every token has a text, so that a server sends each as it would a real one."""
    special, letters = ["<pad>", "<s>", "</s>"], sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*special, *letters, "ab"]
    tokens += [f"Ġw{index}" for index in range(size - len(tokens))]
    backend = Tokenizer(models.BPE({text: i for i, text in enumerate(tokens)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    names = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names)


@cache
def _pool(kind: gguf.GGMLQuantizationType) -> NDArray[np.uint8]:
    values = np.random.RandomState(0).normal(0, 0.02, _POOL).astype(np.float32)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.empty((_POOL // block, size), np.uint8)
    pointers = (it.ctypes.data_as(ctypes.c_void_p) for it in (values, blocks))
    libggml.ggml_quantize_chunk(int(kind), *pointers, *map(ctypes.c_int64, (0, 1, _POOL)), None)
    return blocks


def _vector(key: str, values: torch.Tensor) -> torch.Tensor:
    """Norms are ones and decays fade. Those that come from the config have their real values."""
    constant = torch.full(values.shape, -1.0 if key.endswith("ssm_a") else 1.0)
    return constant if values.is_meta else values.float()


def _write(plan: writer.Plan, types: Mapping[str, str], path: Path, has_data: bool) -> None:
    """Without data, the file is a header and a hole."""
    tensors = {key: (tensor, types[key]) for key, (tensor, _) in plan.tensors.items()}
    writer.write_header(plan._replace(tensors=tensors), path)
    random, alignment = np.random.RandomState(0), gguf.GGUF_DEFAULT_ALIGNMENT
    with path.open("r+b") as file:
        file.seek(0, 2)
        for key, (tensor, type_name) in tensors.items():
            kind = gguf.GGMLQuantizationType[type_name]
            block, size = gguf.GGML_QUANT_SIZES[kind]
            file.seek(-file.tell() % alignment, 1)
            count = math.prod(tensor.shape) // block
            if not has_data:
                file.seek(count * size, 1)
            elif len(tensor.shape) == 1 and not key.endswith("bias"):
                file.write(_vector(key, tensor.floats()).numpy().data)
            else:
                for done in range(0, count, half := _POOL // block // 2):
                    start = random.randint(half)
                    file.write(_pool(kind)[start : start + min(half, count - done)].data)
        file.truncate(file.tell() + -file.tell() % alignment)
