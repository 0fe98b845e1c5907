"""Nothing else can alter a load, and a bad folder gets a quick error that names the cause."""

import io
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as tf
from cli.conftest import run  # noqa: F401
from cli.test_commands import save_with_tokenizer
from formats.helpers import words
from models.zoo import UP, edit_json, edit_tensors, llama, logits
from safetensors.torch import save_file
from torch import nn

import bitlathe
from bitlathe import CheckpointError


@pytest.fixture
def command(run):  # noqa: F811
    return run


def saved(folder, **options):
    model = llama(**options).eval()
    bitlathe.quantize(model)
    bitlathe.save(model, folder)
    return model


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot rename a file that is open")
def test_a_load_during_saves_is_wholly_one_model(tmp_path):
    models = [saved(tmp_path, rms_norm_eps=eps) for eps in (1e-6, 1e-2)]
    expected, done, seen = list(map(logits, models)), threading.Event(), []

    def save_in_turn():
        while not done.is_set():
            for model in models:
                bitlathe.save(model, tmp_path, max_shard_bytes=20_000)

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save_in_turn)
        try:
            while (len(seen) < 30 or len(set(seen)) < 2) and not saving.done():
                found = logits(bitlathe.load(tmp_path))
                seen.append([torch.equal(found, one) for one in expected].index(True))
        finally:
            done.set()
        saving.result()


def test_loads_on_several_threads(tmp_path):
    saved(tmp_path)
    dtypes = [torch.float32, torch.bfloat16]
    expected = {dtype: logits(bitlathe.load(tmp_path, dtype=dtype)) for dtype in dtypes}
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda dtype: bitlathe.load(tmp_path, dtype=dtype), dtypes * 12))
    for model, dtype in zip(models, dtypes * 12, strict=True):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(logits(model), expected[dtype])
    later = llama()
    assert (later.lm_head.weight is later.model.embed_tokens.weight, later.dtype) == (1, dtypes[0])


@pytest.mark.parametrize("load", [bitlathe.load, tf.AutoModelForCausalLM.from_pretrained])
def test_later_changes_to_the_file_do_not_reach_the_model(tmp_path, load):
    expected, path = logits(saved(tmp_path / "one")), tmp_path / "one" / "model.safetensors"
    model = load(path.parent)
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(logits(model), expected)
    os.truncate(path, 0)
    assert torch.equal(logits(model), expected)


def layers(count):
    return nn.Sequential(*(nn.Linear(32, 8, bias=False, device="meta") for _ in range(count)))


def write_layers(folder, count, method):
    if method == "bitlathe":
        layer = bitlathe.nn.Linear.from_float(nn.Linear(32, 8, bias=False), bits=4).state_dict()
    else:
        layer = {"qweight": words(torch.ones(8, 32).int(), 4).T, "scales": torch.ones(1, 8)}
        layer["qzeros"] = words(torch.full((1, 8), 7), 4)
    folder.mkdir()
    tensors = {f"{i}.{k}": t.contiguous().clone() for i in range(count) for k, t in layer.items()}
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": method, "format_version": 1, "bits": 4, "group_size": 64}
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))


@pytest.mark.parametrize("method", ["bitlathe", "gptq"])
def test_a_file_is_opened_once_and_each_byte_read_once(tmp_path, method, monkeypatch):
    write_layers(tmp_path / "many", 200, method)
    opened, counts, plain_open = [], [], Path.open

    class Counting(io.BufferedReader):
        def readinto(self, buffer):
            counts.append(len(buffer))
            return super().readinto(buffer)

    def counting_open(path, mode="r", *args, **kwargs):
        if path.suffix != ".safetensors":
            return plain_open(path, mode, *args, **kwargs)
        opened.append(path)
        return Counting(io.FileIO(path))

    monkeypatch.setattr(Path, "open", counting_open)
    bitlathe.load(tmp_path / "many", into=layers(200))
    (path,) = opened
    assert sum(counts) == pytest.approx(path.stat().st_size, rel=0.01)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


BAD_CONFIGS = [
    ({"hidden_act": "SILU"}, "hidden_act='SILU'"),
    ({"num_key_value_heads": 0}, "num_key_value_heads=0"),
    ({"num_hidden_layers": 10**6}, "num_hidden_layers 1000000, over the limit of 1,024"),
    ({"num_labels": 10**9}, "num_labels 1000000000, over the limit"),
    ({"text_config": {"num_local_experts": 10**8}}, "num_local_experts 100000000, over the limit"),
    ({"extra": nested(40)}, "deeper than the limit of 32"),
    ({"extra": [0] * 1_000_001}, "more values than the limit"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_CONFIGS, ids=[m for _, m in BAD_CONFIGS])
def test_a_bad_config_is_named_in_our_folder_and_a_float_one(command, tmp_path, changes, message):
    saved(ours := tmp_path / "ours")
    floats = save_with_tokenizer(llama(), tmp_path / "float")
    for folder in (ours, floats):
        edit_json(folder / "config.json", lambda config: config.update(changes))
    with pytest.raises(CheckpointError, match=f"config.json.*{message}"):
        bitlathe.load(ours)
    code, _, err = command("quantize", floats, tmp_path / "out", "--calibration=none")
    assert (code, "config.json" in err, message in err) == (1, True, True)


def test_the_zeros_of_a_list_are_not_blamed(tmp_path):
    saved(tmp_path, no_rope_layers=[0] * 8)
    edit_json(tmp_path / "config.json", lambda config: config.update(num_key_value_heads=0))
    with pytest.raises(CheckpointError, match=r"\); check num_key_value_heads=0$"):
        bitlathe.load(tmp_path)


@pytest.mark.parametrize("text", ['{"eos_token_id": ', "[]", '{"max_new_tokens": -1}', "[" * 10**5])
def test_a_bad_generation_config_is_named(command, tmp_path, text):
    saved(ours := tmp_path / "ours")
    floats = save_with_tokenizer(llama(), tmp_path / "float")
    for folder in (ours, floats):
        (folder / "generation_config.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"generation_config\.json"):
        bitlathe.load(ours)
    assert "generation_config.json" in command("generate", floats, "?")[2]


UNDER_A_CAP = """
import json, os, resource, sys, time
import bitlathe
folder = sys.argv[1]
bitlathe.load(folder)
with open("/proc/self/statm") as status:
    cap = int(status.read().split()[0]) * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
path = folder + "/config.json"
config = json.load(open(path))
for changes in json.loads(sys.argv[2]):
    with open(path, "w") as file:
        json.dump(config | changes, file)
    if not changes:
        os.truncate(path, 5 << 30)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, -1))
    try:
        bitlathe.load(folder)
    except bitlathe.CheckpointError as error:
        print("memory" not in str(error).lower())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_absurd_configs_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    saved(tmp_path)
    changes = [{key: 10**9} for key in ("num_hidden_layers", "num_labels", "vocab_size")]
    changes += [{"head_dim": 10**9}, {"num_hidden_layers": 1024}, {}]
    arguments = [sys.executable, "-c", UNDER_A_CAP, tmp_path, json.dumps(changes)]
    printed = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["True"] * len(changes)


@pytest.mark.parametrize("settings", [True, False])
def test_scales_are_never_dropped(command, tmp_path, settings):
    folder = save_with_tokenizer(llama(), tmp_path / "fp8")
    fp8 = {UP: torch.ones(96, 64).to(torch.float8_e4m3fn), f"{UP}_scale": torch.tensor(0.01)}
    edit_tensors(folder, lambda tensors: tensors.update(fp8))
    if settings:
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    code, _, err = command("quantize", folder, tmp_path / "out", "--calibration=none")
    assert (code, ("hf_quant_config.json" if settings else f"{UP}_scale") in err) == (1, True)


def test_no_tensor_is_dropped_without_a_word(command, tmp_path):
    saved(ours := tmp_path / "ours")
    floats = save_with_tokenizer(llama(), tmp_path / "float")
    for folder in (ours, floats):
        edit_tensors(folder, lambda tensors: tensors.update({"v_head.weight": torch.ones(1, 64)}))
        with pytest.warns(UserWarning, match=r"no place for 1 of .* v_head\.weight"):
            assert command("quantize", folder, tmp_path / "out", "--calibration=none")[0] == 0


@pytest.mark.parametrize(
    "imports",
    [
        "import bitlathe; assert 'transformers' not in sys.modules; import transformers",
        "import transformers.modeling_utils, bitlathe",
    ],
)
def test_from_pretrained_needs_only_our_import(tmp_path, imports):
    model = saved(tmp_path / "model")
    program = f"""import sys, torch; {imports}
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1] + "/model")
torch.save(model.state_dict(), sys.argv[1] + "/state")"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "state"), model.state_dict(), rtol=0, atol=0)
