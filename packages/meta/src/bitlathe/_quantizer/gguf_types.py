"""GGUF's types as grids, and the type that each of llama.cpp's mixes gives each layer."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from bitlathe._families.registry import family_of_type
from bitlathe._weight.grids import BLOCK, Free, Symmetric, TwoLevel
from bitlathe._weight.rounding import Scheme

_IQ4 = Symmetric((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_WITH_MINIMUM = Free(spans_zero=True)

TYPES = {
    "Q4_0": Scheme(4, 32, Symmetric()),
    "Q4_1": Scheme(4, 32, Free()),
    "Q5_0": Scheme(5, 32, Symmetric()),
    "Q5_1": Scheme(5, 32, Free()),
    "Q8_0": Scheme(8, 32, Symmetric()),
    "IQ4_NL": Scheme(4, 32, _IQ4),
    "IQ4_XS": Scheme(4, 32, TwoLevel(_IQ4, -32, 31)),
    "Q2_K": Scheme(2, 16, TwoLevel(_WITH_MINIMUM, 0, 15)),
    "Q3_K": Scheme(3, 16, TwoLevel(Symmetric(), -32, 31)),
    "Q4_K": Scheme(4, 32, TwoLevel(_WITH_MINIMUM, 0, 63)),
    "Q5_K": Scheme(5, 32, TwoLevel(_WITH_MINIMUM, 0, 63)),
    "Q6_K": Scheme(6, 16, TwoLevel(Symmetric(), -128, 127)),
}
MIXES = ("Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")
USUAL = {2: "Q2_K", 3: "Q3_K_M", 4: "Q4_K_M", 5: "Q5_K_M", 6: "Q6_K", 8: "Q8_0"}
"""What `bits` stands for."""

_SHORT_ROWS = {
    "IQ4_XS": "IQ4_NL",
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}
_ROLES = {
    "value": r"\.(v_proj|qkv_proj|in_proj_qkv)\.",
    "key": r"\.k_proj\.",
    "output": r"\.self_attn\.(o_proj|out_proj)\.",
    "down": r"\.(down_proj|w2)\b",
}


class Layer(NamedTuple):
    """What a mix asks about a weight."""

    role: str | None
    number: int
    depth: int
    """The blocks in the model."""
    queries_per_key: int
    experts: int
    moved_inputs: int
    """The inputs that stay together where the file puts them in another order; else 0."""

    @classmethod
    def of(cls, key: str, config: Any) -> Layer:
        def setting(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int) and value > 0), 1)

        role = next((role for role, name in _ROLES.items() if re.search(name, f".{key}")), None)
        number = re.search(r"\.(\d+)\.", f".{key}")
        index = int(number[1]) if number else 0
        if getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[min(index, config.num_hidden_layers - 1)]
        heads = setting("num_attention_heads")
        family = family_of_type(getattr(config, "model_type", None))
        return cls(
            role if number else None,
            index,
            setting("num_hidden_layers"),
            heads // setting("num_key_value_heads", "num_attention_heads"),
            setting("num_local_experts", "num_experts"),
            family.gguf.moved_inputs(key, config) if family and family.gguf else 0,
        )

    @property
    def is_early(self) -> bool:
        return self.number < self.depth // 8

    @property
    def is_favoured(self) -> bool:
        """The first and the last eighth of the blocks, and every third between them."""
        is_late = self.number >= 7 * self.depth // 8
        return self.is_early or is_late or (self.number - self.depth // 8) % 3 == 2


def main_type(name: str) -> str:
    return name[:-2] if name in MIXES else name


def head_type(name: str) -> str:
    return "Q8_0" if name == "Q8_0" else "Q6_K"


def type_of_width(name: str, bits: int) -> str:
    """The type of so many bits that is most like `name`."""
    main = main_type(name)
    alike = re.sub(r"\d", str(bits), main, count=1)
    return alike if alike in TYPES else main_type(USUAL[bits])


def layer_type(name: str, layer: Layer) -> str:
    """A mix's type for a layer. llama.cpp's Q2_K is a mix too; other types are used throughout."""
    if name not in (*MIXES, "Q2_K"):
        return name
    return _raised(layer).get(name) or main_type(name)


def _raised(layer: Layer) -> dict[str, str | None]:
    """The mixes that give this layer more than their main type."""
    favoured = dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if layer.is_favoured else None)
    # Beside eight experts, attention is a small part of the file.
    if layer.experts == 8 and layer.role in ("key", "value"):
        return dict.fromkeys((*MIXES, "Q2_K"), "Q8_0")
    if layer.experts == 8 and layer.role == "output":
        return dict.fromkeys(("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M"), "Q5_K")
    if layer.role == "output":
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
    if layer.role == "value":
        is_shared = layer.queries_per_key >= 4
        return favoured | {
            "Q2_K": "Q4_K" if is_shared else "Q3_K",
            "Q2_K_S": "Q4_K" if is_shared else None,
            "Q3_K_M": "Q5_K" if layer.number < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if layer.number < 4 else None,
        }
    if layer.role == "down":
        return favoured | {
            "Q2_K": "Q3_K",
            "Q2_K_S": "Q4_K" if layer.is_early else None,
            "Q3_K_M": "Q5_K" if layer.number < layer.depth // 16 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if layer.is_early else None,
        }
    return {}


def fitting(name: str, inputs: int, layer: Layer) -> Scheme | None:
    """The type, or what llama.cpp takes where its blocks do not divide a row; None for floats."""
    run = layer.moved_inputs or inputs
    if run % BLOCK:
        name = _SHORT_ROWS.get(name, name)
    return None if run % 32 else TYPES[name]
