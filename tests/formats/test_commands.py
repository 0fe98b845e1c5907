import sys

import gguf
import pytest
import torch
import transformers
from formats.helpers import FIXTURES, assert_is, copy, rewrite_gguf
from tokenizers import Tokenizer, models, pre_tokenizers

import bitlathe
from bitlathe._cli import main

FOLDERS = ["gptq", "awq", "compressed-packed", "mlx"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["bitlathe", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr()
        assert stopped.value.code == status, output.err
        return output

    return run


def with_tokenizer(name, tmp_path):
    """Each token is its own number, and the template adds token 7."""
    folder = copy(name, tmp_path)
    if name in FOLDERS:
        backend = Tokenizer(models.WordLevel({str(i): i for i in range(64)}, unk_token="0"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
        tokenizer.chat_template = "{{ messages[0].content }} 7"
        tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["gptq", "compressed-packed", "mlx"])
def test_generate_even_with_marks_on_every_text_file(name, tmp_path, run):
    folder, tokens = with_tokenizer(name, tmp_path), [5, 9, 7]
    model = bitlathe.load(folder, dtype=torch.float32)
    for _ in range(3):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    for path in folder.glob("*.j*"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    answer = run("generate", folder, "5 9", "--max-new-tokens", 3).out
    assert answer.split() == [str(token) for token in tokens[3:]]


@pytest.mark.parametrize("name", [*FOLDERS, "gguf-qwen3"])
def test_quantize_converts_with_the_tokenizer(name, tmp_path, run):
    folder, out = with_tokenizer(name, tmp_path), tmp_path / "out"
    run("quantize", folder, out)
    assert_is(name, out)
    assert (out / "chat_template.jinja").exists()
    assert (out / "tokenizer.json").exists()
    assert not [path for path in out.iterdir() if tmp_path.name.encode() in path.read_bytes()]
    message = run("quantize", folder, out, "--bits", 3, status=1).err
    assert "already quantized" in message
    assert "leave out --bits" in message


def test_a_gguf_file_answers_as_its_conversion_does(tmp_path, run):
    folder, prompt = FIXTURES / "gguf-mistral-split", ("the fox", "--max-new-tokens", 8)
    run("quantize", folder, tmp_path, "--filename", "model-00001-of-00002.gguf")
    answer = run("generate", folder / "model-00001-of-00002.gguf", *prompt).out
    assert answer.strip()
    assert answer == run("generate", tmp_path, *prompt).out


def test_a_gguf_file_of_floats_is_quantized(tmp_path, run):
    source = FIXTURES / "gguf-qwen3" / "model.gguf"
    floats = {
        tensor.name: (gguf.dequantize(tensor.data, tensor.tensor_type), None)
        for tensor in gguf.GGUFReader(source).tensors
    }
    path = rewrite_gguf(source, tmp_path / "f32.gguf", tensors=floats)
    run("quantize", path, tmp_path / "out", "--bits", 3)
    assert bitlathe.load(tmp_path / "out").model.layers[0].mlp.up_proj.weight.bits == 3
