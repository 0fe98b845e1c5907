"""All that `bitlathe` promises. A change to public_surface.txt changes that promise."""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import torch
import typer

import bitlathe
from bitlathe._chat.answers import Answer, Piece, ToolCall
from bitlathe._chat.engine import Stream
from bitlathe._cli import app


def signature(function):
    """Without annotations, which each Python prints in its own way."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def public_modules(module):
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", []), f"{module.__name__}."):
        if "._" not in found.name:
            yield from public_modules(importlib.import_module(found.name))


def members(name, kind, instance=None):
    """What our own classes add to those of torch and transformers."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("bitlathe")]
    names = {member for base in ours for member in vars(base)}
    names |= set(getattr(instance, "__dict__", ()))
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for member in sorted(member for member in names if not member.startswith("_")):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


def exports(module):
    for short in sorted(module.__all__):
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        elif callable(value):
            yield name + signature(value)
            if inspect.isclass(value):
                yield from members(name, value)


def results():
    """The objects whose classes have no public name."""
    layer = torch.nn.Linear(16, 2)
    report = bitlathe.quantize(layer)
    with bitlathe.override("aten::mul.Tensor", "CPU", torch.mul) as handle:
        pass
    objects = {
        "backends()[0]": bitlathe.backends()[0],
        "explain()": bitlathe.explain(bitlathe.linear, torch.ones(16), layer.weight),
        "override()": handle,
        "quantize()": report,
        "layer.weight": layer.weight,
        "BitlatheConfig()": bitlathe.BitlatheConfig(),
        "answer": Answer(),
        "stream": Stream(Answer(), None),
        "tool_call": ToolCall("f", {}),
    }
    for name, value in objects.items():
        yield from members(name, type(value), value)
    yield from (f"piece.{name}" for name in Piece._fields)


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        words = [each.opts[0] for each in command.params if not getattr(each, "hidden", False)]
        yield " ".join(["bitlathe", name, *(w if w.startswith("-") else w.upper() for w in words)])


def operators():
    """Exported programs name these."""
    schemas = map(str, torch._C._jit_get_all_schemas())
    return sorted(schema for schema in schemas if schema.startswith("bitlathe::"))


def surface():
    names = [line for module in public_modules(bitlathe) for line in exports(module)]
    return [*names, "", *results(), "", *commands(), "", *operators()]


def test_the_public_surface_is_the_promised_one():
    assert surface() == Path(__file__).with_name("public_surface.txt").read_text().splitlines()
