"""Nothing of the user's is lost, and exactly what belongs to the model travels with it."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from cli.conftest import run  # noqa: F401
from cli.test_commands import save_with_tokenizer
from models.zoo import contents, is_quantized, llama, logits, quantized_net

import bitlathe

NONE = "--calibration=none"
posix = pytest.mark.skipif(sys.platform != "linux", reason="modes and names of any bytes")


@pytest.fixture
def command(run):  # noqa: F811
    return run


@pytest.fixture
def mine(tmp_path):
    return save_with_tokenizer(llama(), tmp_path / "mine", "A")


def quantized(folder):
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    bitlathe.quantize(model)
    return model


@pytest.mark.parametrize("shard_size", ["1GB", 50_000])
def test_the_float_original_is_moved_aside_whole(mine, shard_size):
    (mine / "model.safetensors").unlink()
    llama().save_pretrained(mine, max_shard_size=shard_size)
    before, model = contents(mine), quantized(mine)
    with pytest.warns(UserWarning, match="before-bitlathe-1") as caught:
        bitlathe.save(model, mine)
    assert caught[0].filename == __file__
    assert contents(mine / "before-bitlathe-1") == before
    assert torch.equal(logits(bitlathe.load(mine)), logits(model))
    assert tf.AutoTokenizer.from_pretrained(mine).chat_template == "A"
    bitlathe.save(model, mine)
    assert [path.name for path in mine.iterdir() if path.is_dir()] == ["before-bitlathe-1"]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "generation_config.json"])
def test_a_users_file_in_the_way_is_kept_each_time(tmp_path, mine, name):
    out, model = tmp_path / "out", quantized(mine)
    out.mkdir()
    for number in (1, 2):  # the second is an edit of a file that we wrote
        (out / name).write_text(f'{{"mine": {number}}}')
        with pytest.warns(UserWarning, match=f"before-bitlathe-{number}.*{name}"):
            bitlathe.save(model, out)
        assert (out / f"before-bitlathe-{number}" / name).read_text() == f'{{"mine": {number}}}'
        assert torch.equal(logits(bitlathe.load(out)), logits(model))


def test_an_edit_far_into_our_weights_is_kept(tmp_path):
    model = torch.nn.Linear(2048, 2100, bias=False)
    bitlathe.save(model, tmp_path)
    with (tmp_path / "model.safetensors").open("rb+") as file:
        file.seek(-4, 2)
        file.write(b"edit")
    with pytest.warns(UserWarning, match="moved files that bitlathe did not write"):
        bitlathe.save(model, tmp_path)
    assert (tmp_path / "before-bitlathe-1" / "model.safetensors").read_bytes().endswith(b"edit")


def test_an_edit_of_our_config_is_kept(tmp_path, mine):
    model = quantized(mine)
    bitlathe.save(model, out := tmp_path / "out")
    edited = (out / "config.json").read_text().replace("{", '{"my_note": 7,', 1)
    (out / "config.json").write_text(edited)
    with pytest.warns(UserWarning, match="config.json"):
        bitlathe.save(model, out)
    assert (out / "before-bitlathe-1" / "config.json").read_text() == edited


def test_the_readme_opens_the_folder_and_never_replaces_the_users(tmp_path, mine):
    model, names = quantized(mine), {"FOLDER": tmp_path / "out"}
    bitlathe.save(model, tmp_path / "out")
    readme = tmp_path / "out" / "README.md"
    exec(readme.read_text().split("```")[1].removeprefix("python"), names)
    assert torch.equal(logits(names["model"]), logits(model))
    readme.write_text("my card")
    bitlathe.save(model, tmp_path / "out")
    assert readme.read_text() == "my card"


@pytest.mark.parametrize("template", ["B", None])
def test_a_second_model_brings_its_own_tokenizer(command, mine, tmp_path, template):
    other, out = save_with_tokenizer(llama(), tmp_path / "other", template), tmp_path / "out"
    assert [command("quantize", source, out, NONE)[0] for source in (mine, other)] == [0, 0]
    assert tf.AutoTokenizer.from_pretrained(out).chat_template == template
    bitlathe.save(quantized(mine), out)
    assert tf.AutoTokenizer.from_pretrained(out).chat_template == "A"
    assert not any(path.is_dir() for path in out.iterdir())


def test_other_files_beside_the_source_stay_behind(command, mine, tmp_path):
    expected = {*contents(mine), "README.md"}
    for name in ("private-word2vec.model", "secrets.json", "notes.txt", "tokenizer-old.json"):
        (mine / name).write_text("private")
    assert command("quantize", mine, tmp_path / "out", NONE)[0] == 0
    assert contents(tmp_path / "out").keys() == expected


@posix
def test_a_private_file_stays_private(tmp_path):
    bitlathe.save(quantized_net(), tmp_path)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).chmod(0o600)
    bitlathe.save(quantized_net(), tmp_path, max_shard_bytes=2000)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("[cm]*")}
    assert modes == {0o600}


@posix
def test_a_folder_whose_name_is_not_utf_8(command, mine, tmp_path):
    model, out = quantized(mine), tmp_path / os.fsdecode(b"caf\xe9")
    bitlathe.save(model, out, tokenizer=tf.AutoTokenizer.from_pretrained(mine))
    assert torch.equal(logits(bitlathe.load(out)), logits(model))
    bitlathe.save(bitlathe.load(out), tmp_path / "plain")
    answers = [
        command("generate", f, "?", "--max-new-tokens=4")[:2] for f in (out, tmp_path / "plain")
    ]
    assert answers[0] == answers[1]
    assert answers[0][0] == 0


def test_a_bad_destination_is_found_before_the_model_is_read(command, mine, tmp_path):
    (tmp_path / "file").write_text("")
    for out, message in [(tmp_path / "file" / "out", "is not a folder"), (mine, "did not write")]:
        code, _, err = command("quantize", tmp_path / "no such model", out)
        assert (code, message in err) == (1, True)


@pytest.mark.parametrize("step", range(1, 9))
def test_after_a_killed_save_the_old_model_loads_or_is_pointed_to(tmp_path, monkeypatch, step):
    old, new, out, killed = llama(), llama(), tmp_path / "out", tmp_path / "killed"
    for model in (old, new):
        bitlathe.quantize(model.eval())
    bitlathe.save(old, out)
    replace, calls = Path.replace, []

    def copying(source, target):  # what a kill would leave, since no handler runs
        calls.append(source)
        if len(calls) == step:
            shutil.copytree(out, killed)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", copying)
    monkeypatch.setattr("bitlathe._formats.opening._ATTEMPTS", 2)
    bitlathe.save(new, out)
    if step > 1:
        (moved,) = killed.glob(".bitlathe-old-*")
        with pytest.raises(bitlathe.CheckpointError, match=f"back from .*{moved.name}"):
            bitlathe.load(killed)
        shutil.copytree(moved, killed, dirs_exist_ok=True)
    assert torch.equal(logits(bitlathe.load(killed)), logits(old))


@pytest.mark.parametrize("view", [torch.conj, lambda values: values.conj().imag])
def test_a_lazily_negated_buffer_keeps_its_sign(tmp_path, view):
    model, empty, values = quantized_net(), quantized_net(), torch.tensor([1 + 2j])
    model.register_buffer("turns", view(values))
    empty.register_buffer("turns", view(values * 0).clone())
    bitlathe.save(model, tmp_path)
    assert bitlathe.load(tmp_path, into=empty).turns.tolist() in ([1 - 2j], [-2])


def test_layers_that_a_merge_left_in_float_are_packed(command, mine, tmp_path):
    model, merged, out = quantized(mine), tmp_path / "merged", tmp_path / "out"
    model.model.layers[0].mlp.up_proj.weight.data.add_(0.01)
    bitlathe.save(model, merged)
    assert "1 layers stay in float" in command("quantize", merged, out)[2]
    assert command("quantize", merged, out, "--bits=4")[0] == 0
    assert all(is_quantized(p) for p in bitlathe.load(out).parameters() if p.ndim == 2)
