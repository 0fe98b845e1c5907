"""Describes the norms and MLPs that many families share.

transformers copies these classes from family to family. A class is recognised by being one of its
own with the same code as the original, never by its attributes' names.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitlathe._families.builder import Builder, full_name
from bitlathe._families.guard import Guard, methods
from bitlathe.nn._layers import float_class
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import Columns

_ACTIVATIONS: dict[str, ops.Activation] = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUTanh": "gelu_tanh",
}
_EXPERT_SETTINGS = {
    "has_gate": True,
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
    "has_post_expert_norm": False,
}
_FUNCTIONS = {
    functional: "conv1d dropout embedding gelu linear scaled_dot_product_attention sigmoid silu "
    "softmax softplus",
    torch: "matmul rsqrt sigmoid softmax tanh topk",
}
_EXPERT_KERNELS = (None, "auto", "eager", "grouped_mm", "batched_mm")

Describe = Callable[[Builder, nn.Module, Columns, Columns, float | None], None]
"""Adds the operations for `out = module(x)`, or for `out += add * module(x)`."""


def describe(
    builder: Builder, module: nn.Module, x: Columns, out: Columns, add: float | None = None
) -> None:
    kind = float_class(type(module))
    if (block := recognise(kind)) is None:
        raise builder.guard.decline(module, f"is a {full_name(kind)}, whose code is unknown")
    builder.guard.own_methods(module)
    if add is None or block.can_add:
        block.describe(builder, module, x, out, add)
    else:
        block.describe(builder, module, x, result := builder.columns("result", out.width), None)
        builder.add(ops.Add(result, out, add))


def check_functions(guard: Guard) -> None:
    """Checks torch's functions that a model's own forward would call."""
    for owner, names in _FUNCTIONS.items():
        for name in names.split():
            guard.unpatched(owner, name)


def norm(builder: Builder, module: nn.Module, x: Columns, out: Columns, offset: float) -> None:
    epsilon = builder.guard.get(module, "variance_epsilon")
    epsilon = builder.guard.get(module, "eps") if epsilon is None else epsilon
    builder.add(ops.RmsNorm(x, out, builder.vector(module, "weight"), epsilon, offset))


def gated(
    builder: Builder,
    module: nn.Module,
    names: tuple[str, str, str],
    function: ops.Activation,
    x: Columns,
    out: Columns,
    add: float | None,
) -> None:
    """An MLP whose children of these names are its gate, up and down projections."""
    width = builder.outputs(module, names[0])
    gate, up = builder.columns("mlp", 2 * width).split(width, width)
    builder.project(module, x, add=None, **{names[0]: gate, names[1]: up})
    builder.add(ops.Gate(gate, up, gate, function))
    builder.project(module, gate, add=add, **{names[2]: out})


def mlp(builder: Builder, module: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
    names = "gate_proj", "up_proj", "down_proj"
    gated(builder, module, names, activation(builder, module, "act_fn"), x, out, add)


def joined_mlp(
    builder: Builder, module: nn.Module, x: Columns, out: Columns, add: float | None
) -> None:
    both = builder.columns("mlp", builder.outputs(module, "gate_up_proj"))
    gate, up = both.split(both.width // 2, both.width // 2)
    builder.project(module, x, gate_up_proj=both)
    builder.add(ops.Gate(gate, up, gate, activation(builder, module, "activation_fn")))
    builder.project(module, gate, down_proj=out, add=add)


def route(builder: Builder, router: nn.Module, x: Columns, bias: Tensor | None = None) -> Columns:
    """The logits of a router that holds its own weight."""
    [weight] = builder.weights(router, "weight", any_dtype=True)
    logits = builder.columns("routes", weight.shape[0])
    builder.add(ops.Project((ops.Projection(x, logits, weight, bias),)))
    return logits


def experts(
    builder: Builder,
    module: nn.Module,
    routing: ops.Routing,
    x: Columns,
    logits: Columns,
    out: Columns,
) -> ops.Experts:
    check_experts(builder.guard, module)
    gate_up, down = (tuple(builder.weights(module, name)) for name in ("gate_up_proj", "down_proj"))
    return ops.Experts(
        x, logits, out, gate_up, down, routing, activation(builder, module, "act_fn")
    )


def check_experts(guard: Guard, module: nn.Module, **settings: bool) -> None:
    for name, value in (_EXPERT_SETTINGS | settings).items():
        if guard.get(module, name) not in (None, value):
            raise guard.decline(module, "are experts of an unknown kind")
    kernel = guard.get(guard.get(module, "config"), "_experts_implementation_internal")
    if kernel not in _EXPERT_KERNELS:
        raise guard.decline(module, f"run on {kernel}")


def activation(builder: Builder, parent: nn.Module, name: str) -> ops.Activation:
    if builder.guard.get(parent, name) is functional.silu:
        return "silu"
    module = builder.guard.replaced(parent, name)
    if (kind := full_name(type(module))) not in _ACTIVATIONS:
        raise builder.guard.decline(module, f"is a {kind}, and only SiLU and tanh GELU are fused")
    return _ACTIVATIONS[kind]


def _norm(builder: Builder, module: nn.Module, x: Columns, out: Columns, _: float | None) -> None:
    norm(builder, module, x, out, offset=0)


def _centred(
    builder: Builder, module: nn.Module, x: Columns, out: Columns, _: float | None
) -> None:
    norm(builder, module, x, out, offset=1)


def _mixture(builder: Builder, block: nn.Module, x: Columns, out: Columns, _: float | None) -> None:
    guard = builder.guard
    if guard.get(block, "jitter_noise") and guard.get(block, "training"):
        raise guard.decline(block, "adds noise; call model.eval()")
    router, routed = guard.replaced(block, "gate"), guard.replaced(block, "experts")
    if _is_copy(type(router), "qwen3_moe.Qwen3MoeTopKRouter"):
        normalize = bool(guard.get(router, "norm_topk_prob"))
    elif _is_copy(type(router), "mixtral.MixtralTopKRouter"):
        normalize = True
    else:
        raise guard.decline(router, "routes in an unknown way")
    if not _is_copy(type(routed), "mixtral.MixtralExperts"):
        raise guard.decline(routed, "are experts of an unknown kind")
    routing = ops.Routing(guard.get(router, "top_k"), normalize)
    builder.add(experts(builder, routed, routing, x, route(builder, router, x), out))


class Block(NamedTuple):
    suffix: str
    """Of a copy's name. It saves importing the original for other classes."""
    original: str
    describe: Describe
    can_add: bool = False


_BLOCKS = (
    Block("RMSNorm", "llama.LlamaRMSNorm", _norm),
    Block("RMSNorm", "gemma3.Gemma3RMSNorm", _centred),
    Block("MLP", "llama.LlamaMLP", mlp, can_add=True),
    Block("MLP", "phi3.Phi3MLP", joined_mlp, can_add=True),
    Block("SparseMoeBlock", "qwen3_moe.Qwen3MoeSparseMoeBlock", _mixture),
    Block("SparseMoeBlock", "mixtral.MixtralSparseMoeBlock", _mixture),
    Block("SparseMoeBlock", "olmoe.OlmoeSparseMoeBlock", _mixture),
)


def recognise(kind: type) -> Block | None:
    for block in _BLOCKS:
        if kind.__name__.endswith(block.suffix) and _is_copy(kind, block.original):
            return block
    return None


def _is_copy(kind: Any, original: str) -> bool:
    kind = float_class(kind)
    if not kind.__module__.startswith("transformers.models.") or kind.__bases__ != (nn.Module,):
        return False
    return _code(kind) == _code(_original(original))


@functools.cache
def _original(name: str) -> Any:
    family, _, name = name.partition(".")
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)


def _code(kind: type) -> dict[str, Any]:
    """What a class's methods do, whatever their variables are called."""
    functions = {name: inspect.unwrap(vars(kind)[name]) for name in methods(kind)}
    codes = {name: it.__code__ for name, it in functions.items() if inspect.isfunction(it)}
    return {name: (code.co_code, code.co_names, code.co_consts) for name, code in codes.items()}
