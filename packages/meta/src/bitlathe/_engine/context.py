"""What a model's config says about the texts that it can take."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def context_of(config: PreTrainedConfig) -> int | None:
    """The most tokens of a prompt and its answer, or None if the model does not say."""
    config = config.get_text_config(decoder=True)
    context = getattr(config, "max_position_embeddings", None)
    if not (isinstance(context, int) and context > 0):
        return None
    given, longest = getattr(config, "rope_parameters", None) or {}, context
    for rope in [given] if "rope_type" in given else given.values():
        # Users add these scalings to a config, and leave its context as it is.
        if isinstance(rope, dict) and rope.get("rope_type") in ("linear", "yarn", "dynamic"):
            original = rope.get("original_max_position_embeddings") or context
            longest = max(longest, int(original * (rope.get("factor") or 1)))
    return longest


def cache_bytes_per_token(config: PreTrainedConfig, value_bytes: int = 2) -> int:
    """What each further token of a long text adds, when sliding layers have stopped growing."""
    return sum(size for size, window in attention_layers(config, value_bytes) if window is None)


def attention_layers(config: PreTrainedConfig, value_bytes: int) -> list[tuple[int, int | None]]:
    """For each layer that keeps keys and values: the bytes of a token's, and its window."""
    from bitlathe._base.transformers_internals import get_layer_types_and_kwargs

    config, layers = config.get_text_config(decoder=True), []
    if not getattr(config, "num_hidden_layers", None):
        return []
    kinds, settings = get_layer_types_and_kwargs(config)
    for kind, own, layer in zip(kinds, settings, config.per_layer_config, strict=False):
        heads = getattr(layer, "num_attention_heads", None)
        if heads and kind not in ("conv", "linear_attention", "dummy"):
            size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            values = 2 * (getattr(layer, "num_key_value_heads", None) or heads) * size
            layers.append((values * value_bytes, own.get("sliding_window")))
    return layers
