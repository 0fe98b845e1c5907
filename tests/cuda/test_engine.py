"""Whole models on the decoder's kernels, against float twins that run transformers' own code."""

import gc

import gguf
import pytest
import torch
from cuda.stand_in.machine import DEVICE, HAS_GPU
from decoder import twins
from engine import driving
from models.zoo import quantized_with_twin
from text.chat_model import make_tokenizer

import bitlathe
from bitlathe._base.capture import capture
from bitlathe._engine import native, runner
from bitlathe._engine.scheduler import Scheduler
from bitlathe._families.registry import FAMILIES

TOKENIZER = make_tokenizer()


@pytest.fixture(autouse=True)
def made(lasting):
    torch.manual_seed(0)
    return lasting


def pair(family, exact=True, **settings):
    with bitlathe.use("reference"):
        model, twin = twins.pair(family, exact, **settings)
    return model.to(DEVICE), twin


def scheduler_of(engine):
    return engine._engine.scheduler


def test_the_twins_cover_every_family_with_a_step():
    built = {f"{family.split()[0]}ForCausalLM" for family in twins.FAMILIES}
    assert {family.causal_lm for family in FAMILIES if family.step} <= built


@pytest.mark.parametrize("family", twins.FAMILIES)
def test_a_family_answers_as_its_float_twin(family, made, monkeypatch):
    """The longer prompt is past the sliding windows."""
    model, twin = pair(family)
    if made:
        made.driver.backwards = list(twins.FAMILIES).index(family) % 2
    engine = bitlathe.Engine(model, TOKENIZER, cache_size="8MB", draft="none")
    assert scheduler_of(engine).models.runner.plan.decision.backend == "cuda"

    seen = []
    monkeypatch.setattr(native, "fetch", lambda *it: seen.append(it[0].cpu()) or runner.fetch(*it))
    prompts = [driving.text(26), driving.text(3, 1)]
    answers = engine.generate(prompts, max_new_tokens=3)
    for prompt, answer, ours in zip(prompts, answers, torch.stack(seen, 1), strict=True):
        with torch.no_grad():
            theirs = twin(torch.tensor([prompt + answer.tokens[:-1]])).logits[0, -3:]
        assert twins.error(ours, theirs) < 1e-4
        assert answer.tokens == theirs.argmax(-1).tolist()


@pytest.mark.parametrize(("family", "cache_bits"), [("Gemma3", 8), ("Qwen3_5", 16)])
def test_batches_drafts_and_kept_prefixes_change_no_bit(family, cache_bits):
    model, twin = pair(family, exact=False)
    alone, first = driving.Alone(model, cache_bits=cache_bits), driving.text(73)
    expected = alone(first).tokens

    def drafter(done):
        return [token ^ (index == 2) for index, token in enumerate(expected[done:])]

    scheduler = Scheduler(model, cache_bits=cache_bits)
    drafted = driving.add(scheduler, first, drafter=drafter)
    other = driving.add(scheduler, driving.text(5, 1))
    driving.drain(scheduler)
    later = driving.ask(scheduler, [*first[:66], 7, 8])
    assert 0 < drafted.accepted_tokens < drafted.drafted_tokens
    assert later.cached_tokens == 64
    for sequence in (drafted, other, later):
        alone.assert_same_bits(sequence)
    assert driving.error_from_twin(drafted, twin) < 0.05


def test_a_small_model_drafts():
    (model, _), prompt = pair("Llama", num_hidden_layers=1), driving.text(5)
    drafted = driving.ask(Scheduler(model, draft=model), prompt, 8)
    driving.Alone(model).assert_same_bits(drafted)
    assert drafted.accepted_tokens > 0


def test_transformers_own_generate_takes_padding_and_beams():
    model, twin = pair("Lfm2")
    assert bitlathe.explain(model).backend == "cuda"
    ids, mask = twins.prompt(2, 4), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    ours, theirs = (
        twins.generate(it, ids.to(it.device), 3, attention_mask=mask.to(it.device), num_beams=2)
        for it in (model, twin)
    )
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert twins.error(torch.stack(ours.logits).cpu(), torch.stack(theirs.logits)) < 1e-4


@pytest.mark.parametrize("kind", ["Q4_K_M", "IQ4_XS", "Q4_0"])
def test_a_gguf_stays_packed(kind, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 320, "head_dim": 32}
    plain = {"attention_bias": False, "mlp_bias": False, "rope_parameters": None}
    model = twins.build("Llama", **sizes, **plain, num_hidden_layers=1, initializer_range=0.04)
    with bitlathe.use("reference"):
        model, twin = quantized_with_twin(model, format="gguf", gguf_type=kind, exact=False)
    bitlathe.save(model, file := tmp_path / "model.gguf", tokenizer=TOKENIZER, format="gguf")
    model = bitlathe.load(file, device=DEVICE, dtype=torch.bfloat16)

    weights = [it.quantized for it in model.parameters() if hasattr(it, "quantized")]
    held = sum(part.nbytes for it in weights for part in it._matrices[0].parts)
    tensors = gguf.GGUFReader(file).tensors
    assert 1 <= held / sum(it.n_bytes for it in tensors if len(it.shape) == 2) < 1.05
    scheduler = Scheduler(model)
    assert scheduler.models.runner.plan.decision.backend == "cuda"
    assert driving.error_from_twin(driving.ask(scheduler, driving.text(4), 2), twin) < 0.03


def test_greedy_decoding_copies_only_tokens(monkeypatch):
    model, _ = pair("Llama", num_hidden_layers=1)
    engine, copied = bitlathe.Engine(model, TOKENIZER), []
    numpy = torch.Tensor.numpy

    def copy(tensor, force=False):
        copied.extend([tensor.shape] * force)
        return numpy(tensor, force=force)

    monkeypatch.setattr(torch.Tensor, "numpy", copy)
    engine.generate([[5], [6]], max_new_tokens=2)
    assert copied == [(2,), (2,)]
    engine.generate([[5]], max_new_tokens=1, repetition_penalty=1.1)
    assert copied[2:] == [(1, 100)]

    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(bitlathe.BitlatheError, match="logits are nan"):
        engine.generate([[5]], max_new_tokens=1)


@pytest.mark.skipif(HAS_GPU, reason="only the stand-in counts graphs")
def test_graphs_are_shared_by_all_sequences_and_end_with_the_model(made):
    gc.collect()
    driver, before = made.driver, set(made.driver.executables)
    model, _ = pair("Llama", num_hidden_layers=1)
    scheduler = Scheduler(model, draft="none")
    graphs = set(driver.executables)
    driver.replays.clear()
    driver.launches.clear()
    for length in (1, 2, 60):
        driving.add(scheduler, driving.text(length, length), 7)
    steps = driving.drain(scheduler)
    assert (len(driver.replays), len(set(driver.replays[1:]))) == (steps, 1)
    assert {it.variant.kernel for it in driver.launches} == {"copy_rows", "project"}
    assert len(set(driver.executables) - graphs) == 1  # for the 63 rows of the prompts
    del model, scheduler
    gc.collect()
    assert set(driver.executables) <= before


def test_routed_experts_replay_in_a_callers_own_graph():
    model, twin = pair("Mixtral", num_hidden_layers=1)
    block, x = model.model.layers[0].mlp, torch.randn(1, 2, 64, device=DEVICE)
    with torch.no_grad():
        block(x)
        replay, y = capture(x.device, lambda: block(x))
        x.normal_()
        replay()
        assert twins.error(y.cpu(), twin.model.layers[0].mlp(x.cpu())) < 1e-4


@pytest.mark.skipif(HAS_GPU, reason="only the stand-in counts graphs")
def test_a_piece_of_another_family_is_fused_but_for_during_a_capture(monkeypatch, made):
    model, twin = pair("Olmo2", num_hidden_layers=1)
    block, x = model.model.layers[0].mlp, torch.randn(2, 64)
    assert "1 fused Olmo2MLP" in bitlathe.explain(model).kernel
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: made.driver.capturing)
    for is_capturing in (False, True):
        monkeypatch.setattr(made.driver, "capturing", is_capturing)
        made.driver.replays.clear()
        with torch.no_grad():
            assert twins.error(block(x), twin.model.layers[0].mlp(x)) < 1e-4
        assert len(made.driver.replays) == (not is_capturing)
