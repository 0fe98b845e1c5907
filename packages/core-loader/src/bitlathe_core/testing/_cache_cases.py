"""The cases for the operations of `decode` that use a cache. What they may not read is NaN."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from bitlathe_core import decoder as ops
from bitlathe_core.decoder import PAGE, STRIP, Columns
from bitlathe_core.testing import _decoder_oracle as oracle
from bitlathe_core.testing._case import Array, Case, deck, rounded, to_torch
from bitlathe_core.testing._decoder_case import DecodeCase, Trial
from bitlathe_core.testing._oracle import roundoff

Extra = Literal["plain", "padded", "capped", "sinks", "shared", "int8", "huge"]


@dataclass(frozen=True)
class AttentionCase(DecodeCase):
    """RoPE, and attention in the second layer of a cache."""

    heads: tuple[int, int]
    """Of queries, and of keys."""
    head_dim: int
    sequences: tuple[tuple[int, int], ...]
    """The past and the new tokens of each."""
    window: int | None
    extra: Extra = "plain"

    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial:
        (heads, kv_heads), dim, extra = self.heads, self.head_dim, self.extra
        kept = torch.int8 if extra == "int8" else torch.float32 if self.exact else torch.float16
        shape = ops.CacheShape((ops.KeysValues(kv_heads, dim, self.window),) * 2, kept)
        q, k, v, out = Columns(0, 0).split(heads * dim, kv_heads * dim, kv_heads * dim, heads * dim)
        cap = 1.5 if extra == "capped" else None
        sinks = self.floats(rng, heads) if extra == "sinks" else np.full(heads, -np.inf)
        attention = ops.Attention(q, k, v, out, 1, dim**-0.5, cap)
        if extra == "sinks":
            attention = attention._replace(sinks=self.tensor(sinks, device))
        gain = 2.0**20 if extra == "huge" else 1  # of the values, which float16 then cannot hold
        operations: list[ops.Operation] = [
            ops.Rope(Columns(0, k.end), dim, 1),
            ops.Scale(v, v, gain),
        ]
        if extra == "shared":  # another layer's queries leave the keys and values for these
            operations.append(attention._replace(queries=q, scale=1))
            attention = attention._replace(keys=None, values=None)
        operations += [attention, ops.Scale(out, out, 1 / gain)]
        frequencies = rounded(0.8 ** np.arange(dim // 2 if heads % 2 else dim // 3), self.dtype)
        rotation = ops.Rotation(self.tensor(frequencies, device), 1.125)
        rotations = ops.Rotation(torch.zeros(1, device=device)), rotation

        step, inputs, expected, untouched = ops.Step([], []), [], [], []
        for past, tokens in self.sequences:
            x = self.floats(rng, tokens, heads + 2 * kv_heads, dim)
            positions = past + np.arange(tokens) + rng.integers(0, 1000)
            turned = oracle.rope(x[:, :-kv_heads], positions, frequencies, 1.125)
            codes = rng.standard_normal((2, past, kv_heads, dim))
            codes = rounded(codes.clip(-3, 3) * 40 if kept == torch.int8 else codes, kept)
            scales = 2.0 ** rng.integers(-1, 1, codes.shape[:3]) / (32 if kept == torch.int8 else 1)
            old, mask = codes * scales[..., None], np.ones(past + tokens, dtype=bool)
            if extra == "padded":
                mask = rng.random(len(mask)) < 0.9
                mask[: len(mask) // 3] = False
            keys = np.concatenate([old[0], turned[:, heads:]])
            values = np.concatenate([old[1], x[:, -kv_heads:]])
            scores = oracle.scores(turned[:, :heads], keys, dim**-0.5, cap)
            seen = oracle.attention(scores, values, self.window, mask, sinks)
            inputs.append(x.reshape(tokens, -1))
            expected.append(seen.reshape(tokens, -1))

            scales[1] *= gain
            first = max(0, past + 1 - self.window) if self.window else 0
            pages = _pages(shape, codes, scales, first, len(mask), device)
            for index, page in enumerate(pages):
                held = max(0, past - index * PAGE)
                if page is not None:
                    keys_held, values_held, scales_held = shape.views(page, 1)
                    untouched += [*shape.views(page, 0), scales_held[..., :held]]
                    untouched += [keys_held[:, :held], values_held[:, :held]]
            given = to_torch(mask, torch.bool, device) if extra == "padded" else None
            step.sequences.append(
                ops.Sequence(tokens, tokens, 0, past, (pages,), None, rotations, given)
            )
            step.positions.extend(positions.tolist())
        program = ops.Program(tuple(operations), Columns(0, v.end), out, shape)
        error = 2 / 127 if kept == torch.int8 else max(2e-6, 2 * roundoff(kept))
        x, result = np.concatenate(inputs), np.concatenate(expected)
        return Trial(program, x, result, error, step, untouched=untouched)


def _page(data: Tensor, device: torch.device) -> ops.Page:
    page = ops.Page(data.nbytes, device)
    page.tensor.copy_(data.flatten().view(torch.uint8))
    return page


def _pages(
    shape: ops.CacheShape, codes: Array, scales: Array, first: int, end: int, device: torch.device
) -> list[ops.Page | None]:
    """Lays out [keys and values, positions, heads, ...] from `first` on, as the second layer."""
    _, past, heads, dim = codes.shape
    count, width = -(-end // PAGE), -(-dim // 16) * 16
    padded = np.full((2, count * PAGE, heads, width), 127 if shape.dtype == torch.int8 else np.nan)
    padded[:, first:past, :, :dim] = codes[:, first:]
    factors = np.full((2, count * PAGE, heads), np.nan)
    factors[:, first:past] = scales[:, first:]
    keys, values = padded.reshape(2, count, PAGE, heads, width)
    parts = (
        (keys.transpose(0, 2, 3, 1), shape.dtype),
        (values.transpose(0, 2, 1, 3), shape.dtype),
        (factors.reshape(2, count, PAGE, heads).transpose(1, 3, 0, 2), torch.float32),
    )
    cpu = torch.device("cpu")
    layer = torch.cat(
        [to_torch(it.reshape(count, heads, -1), kind, cpu).view(torch.uint8) for it, kind in parts],
        2,
    )
    pages = torch.stack([torch.full_like(layer, 255), layer], 1)
    return [None if i < first // PAGE else _page(it, device) for i, it in enumerate(pages)]


@dataclass(frozen=True)
class RecurrentCase(DecodeCase):
    """A convolution whose results feed a delta rule."""

    shape: tuple[int, int, int, int]
    """That of a DeltaState."""
    taps: int
    sequences: tuple[tuple[int, int, int], ...]
    """The replayed, new and logged tokens of each."""
    activation: ops.Activation = "silu"

    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial:
        state, length = ops.DeltaState(*self.shape), self.taps - 1
        key_heads, heads, key_dim, value_dim = state
        widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim
        channels, padded_dim = sum(widths), -(-value_dim // STRIP) * STRIP
        raw, a, b, mixed, out = Columns(0, 0).split(channels, heads, heads, channels, widths[2])
        weight, bias = self.floats(rng, channels, self.taps), self.floats(rng, channels)
        rates, decay_bias = self.floats(rng, heads) - 2, self.floats(rng, heads)
        rates = rounded(rates, self.dtype)
        w, c, r, d = (self.tensor(it, device) for it in (weight, bias, rates, decay_bias))
        q, k, v = mixed.split(*widths)
        operations = (
            ops.Convolve(raw, mixed, 0, w, c if self.taps % 2 else None, self.activation),
            ops.DeltaRule(q, k, v, a, b, out, 1, r, d),
        )
        shape = ops.CacheShape((ops.ConvolutionState(channels, length), state))

        def page(values: Array) -> ops.Page:
            return _page(torch.from_numpy(values).float(), device)

        def laid_out(inputs: Array, matrices: Array) -> tuple[Array, Array]:
            strips = np.pad(matrices, ((0, 0), (0, 0), (0, padded_dim - value_dim)))
            strips = strips.reshape(heads, key_dim, -1, STRIP).transpose(0, 2, 1, 3)
            return inputs.ravel(), strips.ravel()

        step, xs, expected, untouched, written = ops.Step([], []), [], [], [], []
        for index, (replayed, tokens, logged) in enumerate(self.sequences):
            is_fresh, is_in_place = index % 3 == 2, index % 3 == 1
            inputs = self.floats(rng, length, channels) * (not is_fresh)
            matrices = self.floats(rng, heads, key_dim, value_dim) * (not is_fresh) / 4
            x = self.floats(rng, replayed + tokens, b.end)
            history = np.concatenate([inputs, x[:, :channels]])
            convolved = oracle.convolve(history, weight) + bias * (self.taps % 2)
            convolved = rounded(oracle.activate(convolved, self.activation), torch.float32)
            queries, keys, values = np.split(convolved, np.cumsum(widths[:2]), 1)
            decays, strengths = np.split(x[:, channels:], 2, 1)
            rule = oracle.DeltaRule(np.exp(rates), decay_bias, key_heads)
            results, states = rule.run(matrices, queries, keys, values, decays, strengths)
            log = np.concatenate([x[:, :channels], keys, values, decays, strengths], 1)

            flat_inputs, flat_matrices = laid_out(inputs, matrices)
            gap = np.full(-flat_inputs.size % 16, np.nan)
            before = page(np.concatenate([flat_inputs, gap, flat_matrices]))
            after = before if is_in_place else page(np.full(shape.recurrent_bytes // 4, np.nan))
            replay = page(np.concatenate([log[:replayed], log[:1] * np.nan]))
            new_log = page(log[: max(logged, 1)] * np.nan)
            recurrence = ops.Recurrence(
                None if is_fresh else before, after, replay, replayed, new_log, logged
            )
            step.sequences.append(ops.Sequence(tokens, tokens, recurrence=recurrence))
            step.positions.extend(range(tokens))
            xs.append(x[replayed:])
            expected.append(results[replayed:])

            settled, floats = len(x) - logged, after.tensor.view(torch.float32)
            flat_inputs, flat_matrices = laid_out(history[settled:][:length], states[settled - 1])
            untouched += [replay.tensor] + [before.tensor] * (not is_in_place)
            written += [
                (floats[: flat_inputs.size], flat_inputs),
                (floats[-flat_matrices.size :], flat_matrices),
            ]
            if logged:
                written.append((new_log.tensor.view(torch.float32), log[settled:].ravel()))
        program = ops.Program(operations, Columns(0, b.end), out, shape)
        x, result = np.concatenate(xs), np.concatenate(expected)
        return Trial(program, x, result, 1e-5, step, None, untouched, written)


def cache_cases(dtypes: Iterator[torch.dtype], flags: Iterator[bool]) -> Iterator[Case]:
    groupings = deck(((1, 1), (2, 1), (9, 3), (8, 2), (5, 1), (6, 1), (14, 2)))
    dims = deck((6, 16, 40, 64, 80, 128))
    extras: Iterator[Extra] = deck(get_args(Extra))
    batches = (
        *(((past, 1),) for past in (0, 63, 64, 600)),
        ((0, 130),),
        ((61, 4), (320, 3), (0, 1), (100, 37)),
    )
    for sequences, window in product(batches, (None, 5, 70)):
        settings = next(groupings), next(dims), sequences, window, next(extras)
        yield AttentionCase(next(dtypes), next(flags), *settings)

    shapes = (1, 1, 5, 7), (2, 4, 16, 40), (2, 2, 128, 128)
    steps = ((0, 1, 0),), ((0, 70, 0), (0, 1, 0), (0, 2, 0)), ((2, 4, 3), (3, 2, 1), (0, 9, 2))
    taps = deck((4, 3, 2, 4, 7))
    activations: Iterator[ops.Activation] = deck(("silu", "identity"))
    for shape, counts in product(shapes, steps):
        yield RecurrentCase(next(dtypes), next(flags), shape, next(taps), counts, next(activations))
