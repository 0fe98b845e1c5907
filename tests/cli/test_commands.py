import io
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as tf
from models.zoo import UP, build, edit_tensors, llama
from tokenizers import Tokenizer, models, pre_tokenizers

import bitlathe

WORDS = ["<s>", "</s>", "?", "user:", "bot:", "[bold]", *(f"[red{i}]" for i in range(90))]
TEMPLATE = "user: {{ messages[0].content }}{% if add_generation_prompt %} bot:{% endif %}"


def save_with_tokenizer(model, folder, template=None):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(tmp_path, capsys):
    torch.manual_seed(0)
    model = llama(tie_word_embeddings=False, max_position_embeddings=16)
    save_with_tokenizer(model, tmp_path / "[b]a model", TEMPLATE)
    capsys.readouterr()
    return tmp_path / "[b]a model"


def greedy_text(folder, prompt, count, bits):
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    bitlathe.quantize(model, bits=bits, exact=True)
    tokens = [WORDS.index(word) for word in prompt.split()]
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return " ".join(WORDS[token] for token in tokens[-count:]) + "\n"


def test_generate_answers_through_the_chat_template(run, folder):
    code, out, err = run("generate", folder, "[bold]", "--bits=3", "--max-new-tokens=5", "--exact")
    assert (code, out) == (0, greedy_text(folder, "user: [bold] bot:", 5, 3))
    assert re.search(r"MB on cpu \(weights: 14 at 3 bits, 2 at 6 bits\)", err)
    assert re.search(r"prompt: 3 tokens, [\d.]+ tokens/s; answer: 5 tokens, [\d.]+ tokens/s", err)


def test_generate_continues_plain_text_to_the_end_of_the_context(run, folder):
    (folder / "chat_template.jinja").unlink()
    code, out, _ = run("generate", folder, "[bold] [red7]", "--exact")
    assert (code, out) == (0, " " + greedy_text(folder, "[bold] [red7]", 14, 4))
    assert "has no tokens" in run("generate", folder, "")[2]


def test_sampling_follows_the_seed(run, folder):
    texts = [run("generate", folder, "?", "--temperature=1", f"--seed={s}")[1] for s in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_a_terminal_gets_a_progress_bar_and_odd_text_is_no_error(run, folder, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    code, _, err = run("generate", folder, "\udcff é", "--max-new-tokens=1")
    assert code == 0
    assert re.search("Quantizing.*100%", err)


def test_quantize_writes_a_folder_that_generate_runs(run, folder, tmp_path):
    out = tmp_path / "out"
    options = ["--head-bits=8", "--group-size=none", "--skip=*.o_proj", "--per-layer=*.mlp=2"]
    assert run("quantize", folder, out, *options)[:2] == (0, "")
    model = bitlathe.load(out)
    block = model.model.layers[0]
    assert [layer.bits for layer in (model.lm_head, block.mlp.up_proj)] == [8, 2]
    assert (block.self_attn.q_proj.group_size, type(block.self_attn.o_proj)) == (
        None,
        torch.nn.Linear,
    )

    assert run("quantize", folder, out, "--bits=5", "--calibration=none")[0] == 0
    question = ["[bold]", "--max-new-tokens=5", "--exact"]
    assert run("generate", out, *question)[1] == greedy_text(folder, "user: [bold] bot:", 5, 5)
    assert "already quantized, with bits=5" in run("generate", out, *question, "--bits=4")[2]
    assert "--head-bits applies only to" in run("quantize", out, out, "--head-bits=8")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate MODEL ? --bits 9", "--bits must be from 1 to 8, got 9"),
        ("generate MODEL ? --group-size 20", "multiple of 16"),
        ("generate MODEL ? --group-size many", "got 'many'"),
        ("generate MODEL ? --device abacus", "cannot use the device 'abacus'"),
        ("generate MODEL ? --device cuda:99", "cannot use the device 'cuda:99'"),
        ("generate MODEL ? --device meta", "holds no values"),
        ("generate MODEL ? --temperature nan", "0 or more, got nan"),
        ("generate MODEL ? --top-p 1.5", "--top-p must be from 0 to 1, got 1.5"),
        ("generate MODEL ? --top-k -1", "--top-k must be 0 or more, got -1"),
        ("chat MODEL --repetition-penalty 0", "--repetition-penalty must be from 0.01 to 100"),
        ("chat MODEL --context 17", "context must be at most this model's 16, got 17"),
        ("generate MODEL ? --adapter ./nothing", "the adapter ./nothing cannot be loaded"),
        ("serve MODEL --api-key=", "--api-key must be"),
        ("generate ./nothing ?", "nothing does not exist"),
        ("generate no--such ?", "'no--such' is not a folder, and could not be fetched"),
        ("generate . ?", "config.json cannot be read"),
        ("quantize MODEL MODEL", "would be lost"),
        ("quantize MODEL out --skip nothing", "matches no module"),
        ("quantize MODEL out --per-layer lm_head", "PATTERN=BITS"),
    ],
)
def test_bad_input_gets_one_message(run, folder, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    code, out, err = run(*(folder if word == "MODEL" else word for word in arguments.split()))
    (line,) = (line for line in err.splitlines() if not line.endswith("..."))
    assert (code, out) == (1, "")
    assert line.startswith("bitlathe: ")
    assert message in line
    assert not (tmp_path / "out").exists()


def replace_with_encoder(folder):
    shutil.rmtree(folder)
    save_with_tokenizer(build("bert"), folder)


def with_template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


def ask_for_remote_code(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["Homemade"]}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_tensors(f, lambda t: t[UP].fill_(torch.nan)), f"{UP}: .* has a NaN"),
        (lambda f: edit_tensors(f, lambda t: t.pop(UP)), f"lacks the tensor {UP}"),
        (lambda f: os.truncate(f / "model.safetensors", 5000), "cannot be read"),
        (lambda f: os.truncate(f / "tokenizer.json", 50), "tokenizer of .* is unreadable"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "has no tokenizer"),
        (with_template("{% if %}"), "chat template failed: Expected an expression"),
        (with_template("{{ messages + 1 }}"), "chat template failed: can only concatenate"),
        (with_template("{{ raise_exception('no') }}"), "chat template refuses these messages: no"),
        (with_template("{# nothing #}"), "the prompt has no tokens"),
        (replace_with_encoder, "does not generate text"),
        (ask_for_remote_code, "runs no remote code"),
    ],
)
def test_a_bad_model_gets_a_message(run, folder, damage, message):
    damage(folder)
    code, out, err = run("generate", folder, "?")
    assert (code, out) == (1, "")
    assert re.match(f"bitlathe: .*{message}", err.splitlines()[-1])


def test_a_prompt_that_is_too_long(run, folder):
    assert "the prompt has 22 tokens" in run("generate", folder, "? " * 20)[2]


def test_without_the_models_extra():
    program = "import sys; sys.modules['transformers'] = None; import bitlathe.__main__"
    command = [sys.executable, "-c", program, "generate", "a/b", "Hello"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r'bitlathe: .*pip install "bitlathe\[models\]"\n', result.stderr)


def test_a_real_model_answers(run):
    # The 360M model is torn between answering such a question and declining, in float32 too.
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of Italy?"
    code, out, _ = run("generate", name, question, "--bits", "4", "--max-new-tokens", "10")
    assert code == 0
    assert "The capital of Italy is Rome" in out


@pytest.mark.parametrize("option", ["--help", "--version"])
@pytest.mark.parametrize("is_script", [False, True])
def test_help_and_version_do_not_import_torch(option, is_script, tmp_path):
    script = tmp_path / "bitlathe"
    script.write_text("from bitlathe._cli import main; main()")
    start = [script] if is_script else ["-m", "bitlathe"]
    command = [sys.executable, "-X", "importtime", *start, option]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert imported & {"typer", "torch", "numpy", "transformers", "starlette"} == {"typer"}
    expected = "Usage: bitlathe " if option == "--help" else f"bitlathe {bitlathe.__version__}\n"
    assert result.stdout.startswith(expected)
