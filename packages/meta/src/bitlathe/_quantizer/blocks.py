"""Running a model one block at a time, whatever its architecture.

One ordinary run of each input records the calls of the blocks. An argument that the previous block
returned is not kept, since running that block again gives it back. Where the blocks are known to
form a plain chain, that run leaves them out, and so each block runs only once.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bitlathe._base.paging import release
from bitlathe._base.torch_internals import GLOBAL_HOOKS, tree_leaves, tree_map_only
from bitlathe._families.registry import step_of
from bitlathe._quantizer.running import Input
from bitlathe.nn._layers import float_class


def find_blocks(module: nn.Module, layers: Container[nn.Module]) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules that hold any of `layers`."""
    if not any(inner in layers for inner in module.modules()):
        return
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from find_blocks(child, layers)


def is_chain(model: nn.Module, blocks: Sequence[nn.Module]) -> bool:
    """Whether each block's output goes to the next alone, and the last one's to the head."""
    base: Any = getattr(model, "base_model", model)
    step = step_of(float_class(type(base)))
    return (
        step is not None
        and step.is_chain
        and type(model).__module__ == type(base).__module__
        and list(base.get_submodule("layers")) == list(blocks)
        and not any(GLOBAL_HOOKS)
        and not any(_is_changed(module) for module in model.modules())
    )


def _is_changed(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


@contextmanager
def _left_out(blocks: Sequence[nn.Module], last: Callable[[], Tensor]) -> Iterator[None]:
    """Each block hands its input on, and the last one gives what `last` does."""
    with ExitStack() as undo:
        for block in blocks:
            undo.callback(vars(block).pop, "forward")
            vars(block)["forward"] = lambda states, *_, **__: states
        vars(blocks[-1])["forward"] = lambda *_, **__: last()
        yield


class _Recorded(Exception):
    """The rest of the run is not needed."""


def _stop() -> Tensor:
    raise _Recorded


@dataclass(frozen=True)
class _Returned:
    """Stands for a tensor in the previous block's output."""

    position: int


class _Call(NamedTuple):
    block: nn.Module
    arguments: Any


class Trace:
    """One input's way through the blocks."""

    def __init__(self, source: Input) -> None:
        self.source = source
        self.running: list[nn.Module] = []
        """The blocks that have been entered and not left."""
        self._calls: deque[_Call] = deque()
        self._output: list[Any] = []

    def record(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        # Each maps a tensor to its version, which shows a write in place, and to what we keep.
        returned, copies = WeakIdKeyDictionary(), WeakIdKeyDictionary()

        def keep(tensor: Tensor) -> Any:
            version = 0 if tensor.is_inference() else tensor._version
            for known in (returned, copies):
                if tensor in known and known[tensor][0] == version:
                    return known[tensor][1]
            copies[tensor] = version, tensor.clone()
            return copies[tensor][1]

        def enter(block: nn.Module, args: Any, kwargs: Any) -> None:
            if not self.running:
                self._calls.append(_Call(block, tree_map_only(Tensor, keep, (args, kwargs))))
            self.running.append(block)

        def leave(block: nn.Module, args: Any, output: Any) -> None:
            self.running.pop()
            returned.clear()
            for parameter in block.parameters():
                release(parameter)
            for position, leaf in enumerate(tree_leaves(output)):
                if isinstance(leaf, Tensor) and not leaf.is_inference():
                    returned[leaf] = leaf._version, _Returned(position)

        with ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(
                    block.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(block.register_forward_hook(leave))
            self.source.run(model)

    def record_chain(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Runs only what comes before the blocks."""
        with _left_out(blocks, _stop), suppress(_Recorded):
            self.record(model, blocks)

    def finish_chain(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Runs all but the blocks, once they have been replayed."""
        with _left_out(blocks, self._output.pop):
            self.source.run(model)

    def replay_through(self, last: nn.Module) -> None:
        """Runs the recorded calls until none of `last` remains."""
        while any(call.block is last for call in self._calls):
            block, arguments = self._calls.popleft()
            args, kwargs = tree_map_only(_Returned, lambda r: self._output[r.position], arguments)
            self.running = [block]
            with self.source.blamed():
                self._output = tree_leaves(block(*args, **kwargs))
            self.running = []
