"""A float model is quantized once, and whatever befalls the copy costs only time."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from formats.helpers import logits
from formats.tiny_models import byte_level_tokenizer, float_model

import bitlathe
from bitlathe._cli import output
from bitlathe._models.cache import Entry
from bitlathe._models.sources import ModelSource


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("BITLATHE_CACHE", str(tmp_path / "cache"))
    return lambda: sorted(path.parent for path in tmp_path.glob("cache/*/*/config.json"))


@pytest.fixture
def folder(tmp_path):
    float_model().bfloat16().save_pretrained(tmp_path / "float")
    byte_level_tokenizer().save_pretrained(tmp_path / "float")
    return tmp_path / "float"


def start(source, **asked):
    """The logits, and what was said."""
    notes, source = [], ModelSource("generate", str(source), asked, True)
    model = Entry(source, torch.device("cpu"), notes.append).load(torch.float32)
    return logits(model), " ".join(notes)


def test_the_second_start_gives_the_same_answer_from_the_copy(run, folder, kept):
    first, second = (run("generate", folder, "the fox", "--max-new-tokens=8") for _ in range(2))
    assert first[:2] == second[:2] == (0, first[1])
    assert f"kept the quantized model for the next start, in {kept()[0]}" in first[2]
    assert f"using the quantized copy in {kept()[0]}" in second[2]
    assert ("Quantizing" in first[2], "Quantizing" in second[2]) == (True, False)
    assert run("quantize", folder, folder.parent / "out", "--calibration=none", "--bits=3")[0] == 0
    assert len(kept()) == 1


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5_moe_text", "m.gguf"])
def test_the_copy_has_the_same_bits(tmp_path, name):
    if name == "m.gguf":
        bitlathe.save(
            float_model(), tmp_path / name, format="gguf", tokenizer=byte_level_tokenizer()
        )
    else:
        float_model(name).bfloat16().save_pretrained(tmp_path / name)
    (first, _), (second, said) = start(tmp_path / name), start(tmp_path / name)
    assert "using the quantized copy" in said
    assert torch.equal(first, second)


def test_other_settings_weights_or_configs_are_quantized_anew(folder, kept):
    seen = [start(folder)[0], start(folder, bits=5)[0], start(folder, group_size=32)[0]]
    before = (weights := folder / "model.safetensors").stat()
    with weights.open("rb+") as file:  # the same size, inode and time of modification
        file.seek(-128, os.SEEK_END)
        file.write(bytes(64))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(start(folder)[0])
    config = folder / "config.json"
    config.write_text(config.read_text().replace("100.0", "500.0"))
    seen.append(start(folder)[0])
    assert len({tuple(each.flatten().tolist()) for each in seen}) == len(kept()) == 5


def test_the_one_used_longest_ago_makes_room(folder, kept, monkeypatch):
    start(folder, bits=4)
    size = sum(path.stat().st_size for path in kept()[0].iterdir())
    monkeypatch.setenv("BITLATHE_CACHE_LIMIT", str(int(2.5 * size)))
    (mine := kept()[0].with_name("mine")).mkdir()
    used = ["using" in start(folder, bits=bits)[1] for bits in (3, 4, 2, 4, 3)]
    assert (used, len(kept()), mine.exists()) == ([False, True, False, True, False], 2, True)


@pytest.mark.parametrize(("limit", "message"), [("0", ""), ("1kB", "CACHE_LIMIT is 1.0 kB")])
def test_a_limit_that_holds_nothing(folder, kept, monkeypatch, limit, message):
    monkeypatch.setenv("BITLATHE_CACHE_LIMIT", limit)
    assert message in start(folder)[1]
    assert not kept()


@pytest.mark.parametrize("harm", ["cut off", "killed"])
def test_a_damaged_or_unfinished_copy_is_made_again(folder, kept, harm):
    expected, entry = start(folder)[0], kept()[0]
    if harm == "cut off":
        os.truncate(entry / "model.safetensors", 5000)
    else:
        (entry / "config.json").unlink()
        orphan = shutil.copytree(entry, entry.with_name("0" * 32))
    found, said = start(folder)
    assert torch.equal(found, expected)
    assert "kept the quantized model" in said
    assert harm == "cut off" or not orphan.exists()


@pytest.mark.parametrize("disk", ["unwritable", "nearly full", "filled meanwhile"])
def test_a_disk_that_takes_nothing(folder, kept, tmp_path, monkeypatch, disk):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    usage = shutil.disk_usage(tmp_path)._replace(free=10**8)
    if disk == "unwritable":
        (tmp_path / "cache").touch()
    elif disk == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    else:
        monkeypatch.setattr(os, "fsync", full)
    found, said = start(folder)
    assert found.isfinite().all()
    assert "not be kept" in said or "not kept" in said
    assert not list(tmp_path.glob("cache/*/*/*"))


def test_of_several_starts_at_once_one_quantizes(folder):
    start(folder, bits=2)  # imports what the threads need
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(start, [folder] * 3))
    assert sorted("kept the" in said for _, said in results) == [False, False, True]
    assert all(torch.equal(found, results[0][0]) for found, _ in results)


def test_long_work_shows_its_progress_on_a_pipe(run, folder, monkeypatch):
    monkeypatch.setattr(output, "_SECONDS_BETWEEN_LINES", 0)
    first, second = (run("generate", folder, "a", "--max-new-tokens=1")[2] for _ in range(2))
    assert "\nQuantizing: 2/" in first
    assert "\nLoading: 2/" in second
