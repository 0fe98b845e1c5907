"""Every Python block of the manual runs as it is written, or is listed here with the reason.

The blocks of a page follow on from each other, in an empty folder.
"""

import ast
import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from docs.pages import PAGES, ROOT, examples
from docs.reader import read_weight
from models.launch import torchrun
from safetensors.torch import load_file, save_file
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM
from weights.encoded import KINDS, encoded_tensors

import bitlathe
import bitlathe_core

# By page, and by a piece of text that is in that block alone. They are still compiled.
NOT_RUN = {
    "docs/arrayfire.md": {
        'use("arrayfire")': "tests/arrayfire runs it",
        "set_backend(": "tests/arrayfire runs it",
    },
    "docs/ascend.md": {'.to("npu")': "needs an NPU"},
    "docs/cutedsl.md": {
        'use("cutedsl")': "needs an NVIDIA GPU",
        'enable_overrides("cutedsl")': "needs an NVIDIA GPU",
        "register_op_override(": "needs a CUDA build of torch, and the reader's own kernel",
    },
    "docs/mps.md": {'.to("mps")': "needs a Mac"},
    "docs/serving.md": {"OpenAI(": "tests/server runs it", ".parse(": "tests/server runs it"},
    "docs/torchao.md": {"import torchao": "tests/mps, which installs torchao, runs it"},
}
if sys.platform == "win32":
    NOT_RUN["docs/loader.md"] = {"library.address(": "its library is built with a Unix compiler"}


def compiled(page, block):
    """With the page's own line numbers, for tracebacks."""
    return compile("\n" * block.line + block.code, str(ROOT / page), "exec")


def run(page, block, names):
    if launch := re.match(r"# torchrun --nproc-per-node (\d) (\S+)", block.code):
        Path(launch[2]).write_text(block.code)
        assert "Paris" in torchrun(launch[1], launch[2])
    elif page == "docs/quality.md":  # Its lines are alternatives, and each needs a float model.
        for statement in ast.parse(block.code).body:
            names |= tiny_language_model()
            exec(ast.unparse(statement), names)
    else:
        exec(compiled(page, block), names)


def tiny_language_model():
    """Calibrating a real one takes minutes."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=384, num_hidden_layers=1, **sizes))
    texts = ["The lathe turns bits, not wood.", "A group of codes shares one scale."]
    return {"bitlathe": bitlathe, "model": model, "tokenizer": ByT5Tokenizer(), "texts": texts}


def foo_library(monkeypatch):
    """The library that the loader's page looks for, and the names that it takes as imported."""
    if sys.platform != "win32":
        name = "libfoo.2.dylib" if sys.platform == "darwin" else "libfoo.so.2"
        Path("lib").mkdir()
        Path("foo.cpp").write_text('extern "C" int foo_init() { return 0; }')
        subprocess.run(["c++", "-shared", "-fPIC", "foo.cpp", "-o", f"lib/{name}"], check=True)
        monkeypatch.setenv("FOO_PATH", str(Path.cwd()))
    names = {name: getattr(bitlathe_core, name) for name in bitlathe_core.__all__}
    return names | {"ctypes": ctypes, "TYPE_CHECKING": False}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = foo_library(monkeypatch) if page == "docs/loader.md" else {}
    for block in examples(page):
        if block.file:
            assert page == "docs/writing-a-backend.md", "test_example_backend.py runs only those"
        elif any(piece in block.code for piece in NOT_RUN.get(page, ())):
            compiled(page, block)
        else:
            run(page, block, names)


def test_each_excuse_is_for_one_block():
    for page, pieces in NOT_RUN.items():
        for piece in pieces:
            assert sum(piece in block.code for block in examples(page)) == 1, (page, piece)


def test_the_reader_of_the_file_format_reads_every_kind_of_weight(tmp_path):
    folder = ROOT / "tests" / "released" / "version-1" / "folder"
    tensors = load_file(folder / "model.safetensors")
    weights = dict(bitlathe.load(folder, dtype=torch.float32).named_parameters())
    quantized = [name for name in tensors if f"{name}.codes" in tensors]
    assert {weights[name].ndim for name in quantized} == {2, 3}
    for name in quantized:
        torch.testing.assert_close(read_weight(tensors, name), weights[name].dequantize())

    for kind in KINDS:
        tensors, expected = encoded_tensors(kind, (2, 3, 100))
        torch.testing.assert_close(read_weight(tensors, "w"), expected.float())

    # The page's own three codes, permuted and transposed.
    tensors = {
        "weight": torch.tensor([1, 3, 0, 1, 3, 0, 1, 0]),
        "weight.codes": torch.tensor([[0xD1, 0x01]], dtype=torch.uint8),
        "weight.scales": torch.tensor([[2.0]]),
        "weight.offsets": torch.tensor([[-1.0]]),
        "weight.perm": torch.tensor([2, 0, 1], dtype=torch.int32),
    }
    module = torch.nn.ParameterDict({"weight": torch.zeros(3, 1)})
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"quant_method": "bitlathe", "format_version": 1}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    loaded = bitlathe.load(tmp_path, into=module).weight.dequantize()
    assert read_weight(tensors, "weight").tolist() == loaded.tolist() == [[3], [13], [1]]
