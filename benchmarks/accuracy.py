"""What rounding the activations costs: the KL divergence of the default from `exact=True`.

python benchmarks/accuracy.py

The text is prose from Python's language reference, which comes with the interpreter.
"""

from __future__ import annotations

import argparse
import copy
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitlathe
from bitlathe._engine.models import Models
from bitlathe._engine.runner import Span

TOPICS = ("objects", "naming", "exceptions", "types")


def prose() -> str:
    """The paragraphs that are neither headings, lists nor code."""
    paragraphs = (part for topic in TOPICS for part in topics[topic].split("\n\n"))
    return "\n\n".join(
        " ".join(part.split()) for part in paragraphs if part[:1].isalpha() and part.endswith(".")
    )


def mean_kl(reference: torch.Tensor, other: torch.Tensor) -> float:
    """KL(reference || other) in nats, from [tokens, vocabulary] logits, averaged over tokens."""
    p, q = reference.double().log_softmax(-1), other.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        result: torch.Tensor = model(tokens, use_cache=False).logits[0]
    return result


def logits_with_small_cache(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    runner, ids = Models(model, "none", None, None, cache_bits=8).runner, tokens[0].tolist()
    state = runner.new_state(len(ids))
    state.reserve(len(ids))
    return torch.from_numpy(runner.run([Span(state, ids, logits=len(ids))]).logits)


def layer_errors(default: Any, exact: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Each linear layer's relative error, on the inputs that it gets in the exact model."""
    errors = []

    def compare(twin: Any, layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        errors.append((twin(*inputs) - output).norm() / output.norm())

    with ExitStack() as hooks:
        for layer, twin in zip(exact.modules(), default.modules(), strict=True):
            if isinstance(layer, bitlathe.nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(compare, twin)))
        logits(exact, tokens)
    return torch.stack(errors)


def quantized(model: Any, bits: int, group_size: int, exact: bool) -> Any:
    model = copy.deepcopy(model)
    bitlathe.quantize(model, bits=bits, group_size=group_size, exact=exact)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, nargs="+", default=[4], choices=range(1, 9))
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(args.model)(prose(), return_tensors="pt").input_ids
    if not 0 < args.tokens <= tokens.shape[1]:
        parser.error(f"--tokens must be from 1 to {tokens.shape[1]}, got {args.tokens}")
    tokens = tokens[:, : args.tokens]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    unquantized = logits(model, tokens)

    print(f"Mean KL divergence on {args.tokens:,} tokens, {args.model}, group {args.group_size}")
    for bits in args.bits:
        exact, default = (quantized(model, bits, args.group_size, it) for it in (True, False))
        truth, errors = logits(exact, tokens), layer_errors(default, exact, tokens)
        cache = mean_kl(truth, logits_with_small_cache(exact, tokens))
        print(
            f"{bits} bits: default from exact {mean_kl(truth, logits(default, tokens)):.6f}, "
            f"exact from float32 {mean_kl(unquantized, truth):.5f}\n"
            f"  exact with a cache of 8 bits, from exact: {cache:.6f}\n"
            f"  a layer's relative error: median {errors.median():.1e}, worst "
            f"{errors.max():.1e}, over 1e-2 in {(errors > 1e-2).sum()} of {len(errors)}"
        )


if __name__ == "__main__":
    main()
