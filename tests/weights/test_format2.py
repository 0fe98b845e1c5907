"""Tables and two-level scales, wherever a weight goes."""

import copy
import io
import json

import pytest
import torch
from decoder.twins import build, prompt
from models.zoo import IDS, fill_from
from released.modules import Net
from weights.encoded import IQ4, KINDS, QUANTILES, encode, encoded_tensors, encoded_weight
from weights.oracle import error, random_parts, values

import bitlathe
from bitlathe import QuantizedWeight
from bitlathe._checkpoint.shards import Shard, cut, shard_header
from bitlathe.nn._state import Header, from_tensors
from bitlathe_core.format import StoredWeight

each_kind = pytest.mark.parametrize("kind", KINDS)


def encoded_net():
    bitlathe.quantize(net := Net(), group_size=16, head_bits=4, per_layer={"mlp.2": 5}, exact=True)
    return encode(net)


@each_kind
@pytest.mark.parametrize("shape", [(21, 200), (3, 5, 70)])
def test_a_weight_has_its_values_and_a_float_for_each_group(kind, shape):
    weight, expected = encoded_weight(kind, shape)
    assert error(weight.dequantize(), expected) < 1e-6
    assert error(values(weight), expected) < 1e-7
    file = io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=True), copy.deepcopy(weight)):
        assert torch.equal(values(twin), values(weight))
        assert twin.nbytes == weight.nbytes == weight.to("meta").nbytes


@each_kind
@pytest.mark.parametrize("rows", [1, 7, 40])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_products_and_gradients(kind, rows, backend):
    (weight, expected), x = encoded_weight(kind, (520, 512)), torch.randn(rows, 512)
    with bitlathe.use(backend):
        assert error(bitlathe.linear(x, weight), x.double() @ expected.T) < 1e-2
        out = bitlathe.linear(x.requires_grad_(), weight, exact=True)
        out.sum().backward()
    assert error(out, x.double() @ expected.T) < 1e-5
    assert error(x.grad, expected.sum(0).expand_as(x)) < 1e-5


def test_a_table_that_bytes_cannot_hold_runs_in_floats():
    table = [sign * 4.0**-i for i in range(8) for sign in (1, -1)]
    q = torch.randint(12, 16, (32, 256), dtype=torch.uint8)  # the entries that a byte would lose
    kernels = []
    for entries in (QUANTILES, table):
        w = QuantizedWeight.from_codes(
            q, torch.ones(32, 4), None, bits=4, group_size=64, table=entries
        )
        x = torch.randn(12, 256)  # with entries of one sign, a row's errors are nearly one number
        assert error(bitlathe.linear(x, w), x @ torch.tensor(entries)[q.long()].T) < 1e-2
        kernels.append(bitlathe.explain(bitlathe.linear, x, w).kernel.split()[1])
    assert kernels == ["few-row", "exact"]


def test_from_codes_keeps_a_table_and_stores_no_offsets_of_zero():
    q, scales, offsets = random_parts((8, 64), 4, 32)
    table = torch.tensor(IQ4)
    for given, nbytes in ((offsets, 320), (offsets * 0, 288), (None, 288)):
        weight = QuantizedWeight.from_codes(q, scales, given, bits=4, group_size=32, table=table)
        kept = offsets * 0 if given is None else given
        expected = scales.float()[..., None] * table[q.long()].view(8, 2, 32) + kept[..., None]
        assert (weight.nbytes, weight.table.tolist()) == (nbytes, IQ4)
        assert torch.equal(weight.offsets, kept)
        assert error(weight.dequantize(), expected.flatten(1)) < 1e-6


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (IQ4[:15], "must have 16 values, got 15"),
        ([*IQ4[:15], float("nan")], "must be finite"),
        (torch.full((16,), 1e300, dtype=torch.float64), "must be finite"),
        ([IQ4], r"one row of real numbers, got a torch.int64 tensor of shape \[1, 16\]"),
        ("nf4", "one row of real numbers, got str"),
        (None, "offsets must be a tensor unless there is a table"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    q, scales, _ = random_parts((8, 64), 4, 32)
    with pytest.raises((TypeError, ValueError), match=message):
        QuantizedWeight.from_codes(q, scales, None, bits=4, group_size=32, table=table)


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("w", lambda it: it[:9], "10 or more numbers"),
        ("w", lambda it: it[:-1], "must have 16 values"),
        ("w", lambda it: it.index_fill(0, torch.tensor(8), 3), "0 or a power of two"),
        ("w", lambda it: it.index_fill(0, torch.tensor(9), -1), "a block must have"),
        ("w.scales", lambda it: it[:, 1:], "scales must have shape"),
        ("w.scales", lambda it: it.half(), "the dtype of two levels"),
        ("w.scales", lambda it: it | 255, "scales must be finite"),
        ("w.offsets", lambda it: it.new_zeros(8, 1), "offsets must have shape"),
    ],
)
def test_damaged_tensors_are_refused(key, damage, message):
    tensors, _ = encoded_tensors("two-level table", (8, 128))
    tensors[key] = damage(tensors[key])
    with pytest.raises((TypeError, ValueError), match=message):
        from_tensors("w", Header.read("w", tensors["w"]), tensors)


@each_kind
@pytest.mark.parametrize("shard", [Shard(0, 3, 9), Shard(1, 128, 200), Shard(1, 48, 144)])
def test_a_shard_keeps_its_values(kind, shard):
    tensors, expected = encoded_tensors(kind, (9, 200), group=32)
    header = Header.read("w", tensors["w"])
    stored = StoredWeight(*(tensors[f"w.{part}"] for part in StoredWeight._fields))
    part = cut("w", header, stored, None, shard)
    weight = shard_header("w", header, shard).weight("w", part, None)
    assert (
        error(values(weight), expected.narrow(shard.dim, shard.start, shard.stop - shard.start))
        < 1e-7
    )


def test_a_module_saves_exports_and_compiles(tmp_path):
    net = encoded_net()
    expected = fill_from(Net(), net)(IDS)
    bitlathe.save(net, tmp_path / "net")
    config = json.loads((tmp_path / "net" / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == 2
    program = torch.export.export(net, (IDS,))
    torch.export.save(program.run_decompositions(), tmp_path / "net.pt2")
    for module in (
        bitlathe.load(tmp_path / "net", into=Net(), exact=True),
        program.module(),
        torch.export.load(tmp_path / "net.pt2").module(),
        torch.compile(net, backend="aot_eager", fullgraph=True),
    ):
        assert error(module(IDS), expected) < 1e-5


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_the_decoder_and_transformers_own_files(family, tmp_path):
    model = build(family)
    twin = copy.deepcopy(model)
    bitlathe.quantize(model, group_size=16, head_bits=5, exact=True)
    encode(model).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == 2
    again = type(model).from_pretrained(tmp_path)
    assert all(map(torch.equal, again.state_dict().values(), model.state_dict().values()))
    assert "decoder" in bitlathe.explain(model).kernel
    with torch.no_grad():
        expected = fill_from(twin, model)(prompt()).logits
        assert error(model(prompt()).logits, expected) < 1e-4
