"""What programs do with a whole model, each checked against the float twin."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe._base.capture import can_capture, capture
from bitlathe._verify import engine
from bitlathe._verify.checks import Check, NotApplicable
from bitlathe._verify.twins import VOCABULARY, WIDTH, TinyModel, Twins, random_tokens
from bitlathe_core.format import FLOAT_DTYPES
from bitlathe_core.tensors import dtype_name

_STEPS = 4


def checks(backend: str, device: torch.device, shrink: int) -> Iterator[Check]:
    def run(
        check: Callable[[Twins], None], build: Callable[[], nn.Module], dtype: Any, **settings: Any
    ) -> None:
        torch.manual_seed(0)
        with torch.no_grad():
            check(Twins.of(build(), backend, device, dtype, **settings))

    jobs = [
        ("generation", _generation),
        ("side stream", _side_stream),
        ("graph capture", _graph),
        ("LoRA step", _lora_step),
    ]
    dtypes = FLOAT_DTYPES if shrink == 1 else [torch.bfloat16]
    for (section, check), dtype in product(jobs, dtypes):
        yield Check(section, dtype_name(dtype), partial(run, check, TinyModel, dtype))
    for (name, (kind, settings)), dtype in product(engine.MODELS.items(), dtypes):
        check_engine = partial(
            run, engine.check, partial(engine.tiny_model, kind), dtype, **settings
        )
        yield Check("engine", f"{name}, {dtype_name(dtype)}", check_engine)


def _generation(twins: Twins) -> None:
    """Both follow the twin's choice of tokens, since a near tie may go either way."""
    tokens, past, float_past = random_tokens(21), None, None
    for step in range(_STEPS):
        got, past = twins.quantized(tokens.to(twins.device), past)
        expected, float_past = twins.floats(tokens, float_past)
        twins.compare(f"the logits of step {step}", got, expected)
        tokens = expected[-1:].argmax(-1)


def _side_stream(twins: Twins) -> None:
    """The input arrives late on that stream, so a kernel on any other would read the old one."""
    if twins.device.type in ("cpu", "mps"):
        raise NotApplicable(f"{twins.device.type} has no streams")
    module = torch.get_device_module(twins.device)
    x = torch.randn(5, WIDTH)
    arriving, given = x.to(twins.device, twins.dtype), (x * 0).to(twins.device, twins.dtype)
    delay = torch.zeros(2048, 2048, device=twins.device)
    twins.quantized.qkv(given)  # compiling would take longer than the delay
    module.synchronize(twins.device)
    with module.stream(stream := module.Stream(twins.device)):
        for _ in range(8):
            delay @ delay
        got = twins.quantized.qkv(given.copy_(arriving))
    stream.synchronize()
    twins.compare("the outputs", got, twins.floats.qkv(x))


def _graph(twins: Twins) -> None:
    if not can_capture(twins.device):
        raise NotApplicable(f"bitlathe captures no graphs on {twins.device.type}")
    for count in (1, 150):
        given = random_tokens(count).to(twins.device)
        twins.quantized(given)
        replay, (got, _) = capture(twins.device, partial(twins.quantized, given))
        for _ in range(2):
            given.copy_(tokens := random_tokens(count))
            replay()
            twins.compare(f"the replayed logits of {count} rows", got, twins.floats(tokens)[0])


class _LoRA(nn.Module):
    def __init__(self, base: nn.Module, a: Tensor, b: Tensor) -> None:
        super().__init__()
        self.base, self.a, self.b = base, nn.Parameter(a), nn.Parameter(b)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x) + x @ self.a @ self.b
        return output


def _lora_step(twins: Twins) -> None:
    """The adapter is on the first layer, so its gradients pass through all the others."""
    tokens, aim = random_tokens(12), torch.randn(12, VOCABULARY)
    start = torch.randn(WIDTH, 4) / 8, torch.randn(4, 3 * WIDTH) / 8

    def step(model: Any, device: torch.device | str, dtype: torch.dtype) -> list[Tensor]:
        model.requires_grad_(False)
        model.qkv = _LoRA(model.qkv, *(it.to(device, dtype, copy=True) for it in start))
        with torch.enable_grad():
            model(tokens.to(device))[0].backward(aim.to(device, dtype))
        for matrix in (model.qkv.a, model.qkv.b):
            matrix.copy_(matrix + matrix.grad * -0.01)
        return [model.qkv.a.grad, model.qkv.b.grad, model(tokens.to(device))[0]]

    got = step(twins.quantized, twins.device, twins.dtype)
    expected = step(twins.floats, "cpu", torch.float32)
    names = "A's gradients", "B's gradients", "the logits after the step"
    for name, ours, theirs in zip(names, got, expected, strict=True):
        twins.compare(name, ours, theirs)
