"""The frequencies of RoPE, which for some models depend on how long a text is."""

from __future__ import annotations

from torch import nn

from bitlathe._families.builder import Builder
from bitlathe_core.decoder import Rotation


class Rotary:
    """It never calls the module, which keeps the frequencies of its last caller, on any thread."""

    def __init__(self, builder: Builder, module: nn.Module, layer_types: list[str | None]) -> None:
        """`layer_types` has that of each of the program's rotations, or None if all share one."""
        guard = builder.guard
        self._config, self._device = guard.get(module, "config"), builder.device
        kinds = guard.settings(guard.get(module, "rope_type"))
        self._types = [(it, kinds if it is None else kinds[it]) for it in layer_types]
        self.is_dynamic = any("dynamic" in kind for _, kind in self._types)
        """Whether every token past `short_length` has frequencies of its own."""
        self.short_length: int | None = None
        """The most tokens that the usual frequencies serve, if there are others."""
        short = []
        for layer_type, kind in self._types:
            prefix, stored = "" if layer_type is None else f"{layer_type}_", "original_inv_freq"
            if "dynamic" in kind:
                self.short_length = guard.get(module, "original_max_seq_len")
            elif kind == "longrope":
                rope = self._config.rope_parameters
                self.short_length = rope.get(layer_type, rope)["original_max_position_embeddings"]
            else:
                stored = "inv_freq"
            scaling = guard.get(module, f"{prefix}attention_scaling")
            short.append(Rotation(builder.vector(module, prefix + stored), scaling))
        self._short = tuple(short)
        self._long: tuple[Rotation, ...] | None = None

    def is_long(self, length: int) -> bool:
        return self.short_length is not None and length > self.short_length

    def rotations(self, length: int) -> tuple[Rotation, ...]:
        """For a text of this many tokens."""
        if not self.is_long(length):
            return self._short
        if self._long is not None and not self.is_dynamic:
            return self._long
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rotations = list(self._short)
        for index, (layer_type, kind) in enumerate(self._types):
            if "dynamic" in kind or kind == "longrope":
                frequencies, _ = ROPE_INIT_FUNCTIONS[kind](
                    self._config, self._device, seq_len=length, layer_type=layer_type
                )
                rotations[index] = rotations[index]._replace(frequencies=frequencies)
        self._long = tuple(rotations)
        return tuple(rotations)
