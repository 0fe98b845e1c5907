"""The commands' device, on machines whose accelerator is made up."""

from types import SimpleNamespace

import pytest
import torch

from bitlathe._backends import registry
from bitlathe._backends.hints import HINTS
from bitlathe._cli.devices import real_device
from bitlathe._models.loading import _default_dtype


@pytest.fixture
def choose(monkeypatch, capsys):
    """With no vendor's wheel installed. It returns the device's type, and what was said."""
    monkeypatch.setattr(registry, "_entry_points", lambda problems: [])
    monkeypatch.setattr(registry, "_registry", None)
    monkeypatch.delenv("BITLATHE_DISABLE", raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)

    def choose(accelerator, name=None, source=None, programs=()):
        found = accelerator and torch.device(accelerator)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: found)
        monkeypatch.setattr("shutil.which", lambda name: name if name in programs else None)
        return real_device("chat", name, source).type, capsys.readouterr().err

    return choose


@pytest.mark.parametrize("accelerator", ["cuda", "mps"])
def test_a_gpu_without_its_wheel_names_the_extra(choose, accelerator):
    device, said = choose(accelerator, source=SimpleNamespace(has_native_step=False))
    assert (device, HINTS[accelerator].install in said) == ("cpu", True)
    assert choose(accelerator, "cpu") == ("cpu", "")


def test_a_driver_beside_a_torch_without_cuda_is_pointed_out(choose):
    assert "built without CUDA" in choose(None, programs=["nvidia-smi"])[1]
    assert choose(None) == ("cpu", "")


def test_a_mac_keeps_a_family_with_a_native_step_on_its_cpu(choose):
    device, said = choose("mps", source=SimpleNamespace(has_native_step=True))
    assert (device, "native step" in said, "pip install" in said) == ("cpu", True, False)


@pytest.mark.parametrize(
    ("form", "stored", "device", "exact", "expected"),
    [
        ("gguf", torch.float32, "cuda", False, torch.bfloat16),
        ("gguf", torch.float32, "cuda", True, None),
        ("gguf", torch.float32, "cpu", False, None),
        ("gguf", torch.float16, "cuda", False, None),
        ("mlx", torch.float32, "mps", False, None),
    ],
)
def test_a_quantized_gguf_computes_in_16_bits_on_a_gpu(form, stored, device, exact, expected):
    checkpoint = SimpleNamespace(format=form, config={"dtype": stored})
    assert _default_dtype(checkpoint, torch.device(device), exact) == expected
