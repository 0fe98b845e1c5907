"""The `reference` backend's decoder: each operation in plain torch, in float32."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, singledispatch

import torch
from torch import Tensor
from torch.nn import functional

from bitlathe._base.torch_internals import DisableAutocast
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import PAGE
from bitlathe_core.format import dequantize

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}


class _Rows:
    """One sequence's part of a step."""

    def __init__(self, call: ops.DecodeCall, sequence: ops.Sequence, step: ops.Step, first: int):
        self.cache, self.sequence = call.program.cache, sequence
        self.matrix = torch.zeros(
            sequence.tokens, call.program.columns, dtype=torch.float32, device=call.device
        )
        rows = slice(first, first + sequence.tokens)
        self.positions = torch.tensor(step.positions[rows], device=call.device)
        self.token_ids = (step.token_ids or [])[rows]

    def __getitem__(self, columns: ops.Columns) -> Tensor:
        return self.matrix[:, columns.start : columns.end]

    def __setitem__(self, columns: ops.Columns, values: Tensor) -> None:
        self[columns].copy_(values)


def decode(call: ops.DecodeCall, x: Tensor | None, step: ops.Step) -> ops.Result:
    call.check(x, step)
    program, result = call.program, call.new_result(step)
    first, outputs, predicting = 0, [], []
    with torch.no_grad(), DisableAutocast():
        for sequence in step.sequences:
            rows = _Rows(call, sequence, step, first)
            if program.input and x is not None:
                rows[program.input] = x[first : first + sequence.tokens]
            for operation in program.operations:
                _apply(operation, rows)
            outputs.append(rows[program.output][sequence.tokens - sequence.outputs :])
            if program.head:
                predicting.append(rows[program.head.x][sequence.tokens - sequence.logits :])
            first += sequence.tokens
        result.output.copy_(torch.cat(outputs))
        if (head := program.head) and result.logits is not None:
            logits = _linear(torch.cat(predicting), head.weight, head.bias) * head.factor
            result.logits.copy_(_capped(logits, head.cap)[:, : step.vocabulary])
    return result


@singledispatch
def _apply(operation: object, rows: _Rows) -> None:
    raise TypeError(f"decode: {type(operation).__name__} is no operation")


@_apply.register
def _embed(op: ops.Embed, rows: _Rows) -> None:
    rows[op.out] = _values(op.weight)[rows.token_ids]


@_apply.register
def _rms_norm(op: ops.RmsNorm, rows: _Rows) -> None:
    heads, weight = rows[op.x].unflatten(1, (-1, len(op.weight))), op.offset + op.weight.float()
    rows[op.out] = functional.rms_norm(heads, weight.shape, weight, op.epsilon).flatten(1)


@_apply.register
def _project(op: ops.Project, rows: _Rows) -> None:
    for it in op.projections:
        y = _linear(rows[it.x], it.weight, it.bias)
        rows[it.out] = y if it.factor is None else rows[it.out] + it.factor * y


@_apply.register
def _rope(op: ops.Rope, rows: _Rows) -> None:
    frequencies, scaling = rows.sequence.rotations[op.rotation]
    angles = rows.positions[:, None, None] * frequencies.float()
    cos, sin = angles.cos() * scaling, angles.sin() * scaling
    turned = rows[op.x].unflatten(1, (-1, op.head_dim))[..., : 2 * len(frequencies)]
    a, b = turned.chunk(2, -1)
    turned.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))


@_apply.register
def _temperature(op: ops.Temperature, rows: _Rows) -> None:
    rows[op.x] *= 1 + op.growth * (rows.positions[:, None] // op.period).float().log1p()


@_apply.register
def _attention(op: ops.Attention, rows: _Rows) -> None:
    cache, sequence, state = rows.cache, rows.sequence, rows.cache.layers[op.layer]
    assert isinstance(state, ops.KeysValues)
    past, end = sequence.past, sequence.past + sequence.tokens
    window = state.window or end
    first = max(0, past + 1 - window)
    pages = sequence.pages[cache.places[op.layer].kind][first // PAGE : -(-end // PAGE)]
    views = [cache.views(page, op.layer) for page in pages if page]
    cached = []
    for side, columns in enumerate((op.keys, op.values)):
        new = rows[columns].unflatten(1, (-1, state.head_dim)) if columns else ()
        for position, vectors in enumerate(new, past):
            held, slot = views[position // PAGE - first // PAGE], position % PAGE
            held[side][:, slot], held[2][side, :, slot] = cache.encode(vectors)
        whole = torch.cat([it[side].float() * it[2][side, ..., None] for it in views], 1)
        cached.append(whole[:, first % PAGE :][:, : end - first])

    queries = rows[op.queries].unflatten(1, (-1, state.head_dim)).transpose(0, 1)
    keys, values = (it.repeat_interleave(len(queries) // state.heads, 0) for it in cached)
    positions = torch.arange(first, end, device=queries.device)
    distance = positions[past - first :, None] - positions
    seen = (distance >= 0) & (distance < window)
    if sequence.mask is not None:
        seen &= sequence.mask[first:]
    scores = _capped(queries @ keys.mT * op.scale, op.cap).masked_fill(~seen, -torch.inf)
    sinks = torch.full_like(scores[..., :1], torch.finfo(scores.dtype).min)
    if op.sinks is not None:
        sinks.copy_(op.sinks[:, None, None])
    weights = torch.cat([sinks, scores], -1).softmax(-1)[..., 1:]
    rows[op.out] = (weights @ values).transpose(0, 1).flatten(1)


def _history(rows: _Rows, layer: int, new: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """A recurrent layer's state before and after, all its inputs, and how many are not logged."""
    assert rows.sequence.recurrence
    cache, (before, after, replay, replayed, log, logged) = rows.cache, rows.sequence.recurrence
    inputs = torch.cat([cache.log_view(replay, layer)[:replayed], new]) if replay else new
    if log and logged:
        cache.log_view(log, layer)[:logged] = new[-logged:]
    kept = cache.recurrent_view(after, layer)
    state = cache.recurrent_view(before, layer).clone() if before else torch.zeros_like(kept)
    return state, kept, inputs, len(inputs) - logged


@_apply.register
def _convolve(op: ops.Convolve, rows: _Rows) -> None:
    state, kept, inputs, settled = _history(rows, op.layer, rows[op.x])
    inputs = torch.cat([state, inputs])
    kept.copy_(inputs[settled : settled + len(state)])
    sums = (inputs.unfold(0, len(state) + 1, 1) * op.weight).sum(-1)[-len(rows.matrix) :]
    rows[op.out] = _ACTIVATIONS[op.activation](sums if op.bias is None else sums + op.bias)


@_apply.register
def _delta_rule(op: ops.DeltaRule, rows: _Rows) -> None:
    shape, operands = rows.cache.layers[op.layer], (op.keys, op.values, op.decays, op.strengths)
    assert isinstance(shape, ops.DeltaState)
    new = torch.cat([rows[it] for it in operands], 1)
    padded, kept, inputs, settled = _history(rows, op.layer, new)
    padded = padded.flatten(2).contiguous()
    state = padded[..., : shape.value_dim]

    for index, token in enumerate(inputs):
        delta_update(op, shape, state, token)
        if index + 1 == settled:
            kept.copy_(padded.view(kept.shape))
        if (row := index - len(inputs) + len(new)) >= 0:
            queries = _unit(rows[op.queries][row], shape) / shape.key_dim**0.5
            rows[op.out][row] = (queries @ state).flatten()


def delta_update(op: ops.DeltaRule, shape: ops.DeltaState, state: Tensor, token: Tensor) -> None:
    """Changes the [heads, key_dim, value_dim] matrices for one token, given as a log holds it."""
    widths = [it.width for it in (op.keys, op.values, op.decays, op.strengths)]
    keys, values, decays, strengths = token.split(widths)
    rates = op.log_rates.float().exp() * functional.softplus(decays + op.decay_bias)
    state *= (-rates).exp()[:, None, None]
    missing = values.view(shape.heads, 1, -1) - _unit(keys, shape) @ state
    state += _unit(keys, shape).mT * missing * strengths.sigmoid()[:, None, None]


def _unit(x: Tensor, shape: ops.DeltaState) -> Tensor:
    heads = x.view(shape.key_heads, -1).repeat_interleave(shape.heads // shape.key_heads, 0)
    return (heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt())[:, None]


@_apply.register
def _gate(op: ops.Gate, rows: _Rows) -> None:
    rows[op.out] = _ACTIVATIONS[op.activation](rows[op.x]) * rows[op.up]


@_apply.register
def _experts(op: ops.Experts, rows: _Rows) -> None:
    routing, x, logits = op.routing, rows[op.x], rows[op.logits]
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    ranks = logits if routing.choice_bias is None else scores + routing.choice_bias
    chosen = ranks.argsort(dim=-1, descending=True, stable=True)[:, : routing.top_k]
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights /= weights.sum(-1, keepdim=True) + routing.epsilon
    if routing.expert_factors is not None:
        weights *= routing.expert_factors[chosen]
    out = torch.zeros_like(rows[op.out])
    for expert in chosen.unique().tolist():
        taken, places = torch.where(chosen == expert)
        biases = [None if it is None else it[expert] for it in (op.gate_up_bias, op.down_bias)]
        both = _linear(x[taken], op.gate_up[expert], biases[0])
        if op.clamped:
            alpha, limit = op.clamped
            gate, up = both[:, ::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
            gated = gate * (alpha * gate).sigmoid() * (up + 1)
        else:
            gate, up = both.chunk(2, -1)
            gated = _ACTIVATIONS[op.activation](gate) * up
        out[taken] += weights[taken, places, None] * _linear(gated, op.down[expert], biases[1])
    rows[op.out] = out * routing.factor


@_apply.register
def _add(op: ops.Add, rows: _Rows) -> None:
    rows[op.out] += op.factor * rows[op.x]


@_apply.register
def _scale(op: ops.Scale, rows: _Rows) -> None:
    rows[op.out] = rows[op.x] * op.factor * (1 if op.weight is None else op.weight)


@_apply.register
def _gather(op: ops.Gather, rows: _Rows) -> None:
    rows[op.out] = rows[op.x].unfold(1, op.run, op.stride).flatten(1)


@_apply.register
def _clear_padding(op: ops.ClearPadding, rows: _Rows) -> None:
    if (mask := rows.sequence.mask) is not None:
        rows[op.x].masked_fill_(~mask[rows.sequence.past :, None], 0)


def _values(weight: ops.Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.float()
    return dequantize(weight.layout.unpack(weight.parts, weight.info), weight.info)


def _linear(x: Tensor, weight: ops.Weight, bias: Tensor | None) -> Tensor:
    if isinstance(weight, ops.Quantized) and weight.perm is not None:
        x = x[:, weight.perm]
    return functional.linear(x, _values(weight), None if bias is None else bias.float())


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * (x / cap).tanh()
