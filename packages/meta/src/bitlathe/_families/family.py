"""What the project knows of a family of models."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf.ollama import Blob
from bitlathe._conversion.gguf.step import Step
from bitlathe._conversion.settings import Settings
from bitlathe._families.transformer import Transformer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

DRAFTER = "mtp."
"""The start of the names of the layers with which a model drafts its own next tokens."""


@dataclass(frozen=True)
class Gguf:
    """The family in llama.cpp's files."""

    architecture: str
    steps: Sequence[Step]
    names: Mapping[str, str] = field(default_factory=dict)
    """Those of its tensors that `_conversion/gguf/names.py` lacks or has otherwise."""
    aliases: Sequence[str] = ()
    """Other architectures under which it is published. They are only read."""
    recognizes: Callable[[Settings], object] | None = None
    """Tells it by a file's keys from the plainer family whose architecture it shares."""
    ollama: Callable[[Blob], None] = lambda blob: None
    """Changes what ollama's files have otherwise to what llama.cpp's have."""
    drafter_names: Mapping[str, str] = field(default_factory=dict)
    """Of its drafter's tensors outside the drafter's layers."""
    moved_inputs: Callable[[str, PreTrainedConfig], int] = lambda key, config: 0
    """How many inputs of a weight stay together, where a step reorders them; otherwise 0."""
    tokenizer_model: str | None = None
    """llama.cpp's kind of vocabulary, if the family has its own."""
    visible_tokens: Sequence[str] = ()
    """Control tokens that llama.cpp's parser of answers needs, and so must not be hidden."""
    stripping_names: Sequence[str] = ()
    """A model with one of these in its name has control tokens that take the spaces after them."""


@dataclass(frozen=True)
class Mlx:
    """The family in mlx-lm's folders."""

    steps: Sequence[mlx.Step] | None = None
    """Those that write its config. Without any, it is only read."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Parts of transformers' names, with what mlx-lm has in their place."""
    prefix: str = ""
    """That mlx-lm adds to every name."""
    plus_one: str | None = None
    """A pattern for the norms whose weights mlx-lm stores with one added."""
    fits_float16: bool = True
    """Whether its activations do."""
    is_readable: bool = True


@dataclass(frozen=True)
class Family:
    name: str
    """As its makers write it."""
    model_type: str
    """That of its language model's config."""
    backbone: str
    """The class of the layers under its head, as "FOLDER.CLASS" in `transformers.models`."""
    causal_lm: str
    """The class that runs it on text alone."""
    gguf: Gguf | None = None
    mlx: Mlx = Mlx()
    drafter: Callable[[nn.Module, int], nn.Module] | None = None
    """Builds a drafter of so many layers for a backbone, with the names that checkpoints have."""
    publishes_experts_fused: bool = False
    """Whether its float checkpoints hold all experts in one tensor, and not a layer for each."""
    step: type[Transformer] | None = None
    """What describes its native step."""
    wrappers: Sequence[str] = ()
    """The classes that also take images, and that on text alone are the backbone and a head."""
