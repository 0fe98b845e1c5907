"""Whatever transformers does with a model, it does through the decoder, with the twin's result."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf
from decoder.twins import (
    FAMILIES,
    WITH_STATE,
    assert_same_generation,
    assert_same_logits,
    build,
    error,
    generate,
    new_cache,
    pair,
    prompt,
)
from models.zoo import fill_from

import bitlathe
from bitlathe._decoder.plans import BACKBONES


def planned(layer_calls, *args, **options):
    model, twin = pair(*args, **options)
    assert "decoder" in bitlathe.explain(model).kernel, bitlathe.explain(model)
    layer_calls.clear()
    return model, twin


@pytest.fixture
def gemma(layer_calls):
    """It has both kinds of layer, and must never leave the decoder."""
    yield planned(layer_calls, "Gemma3")
    assert not layer_calls


@pytest.fixture(params=WITH_STATE)
def each(request, layer_calls):
    yield planned(layer_calls, request.param)
    assert not layer_calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_generation_is_the_twins(family, layer_calls):
    model, twin = planned(layer_calls, family)
    assert_same_generation(model, twin, prompt(), 200, do_sample=True)
    assert not layer_calls


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_precision_stays_close_token_by_token(family, layer_calls):
    model, twin = planned(layer_calls, family, exact=False)
    ids, caches = prompt(tokens=70), [new_cache(model), new_cache(twin)]
    with torch.no_grad():
        ours, theirs = (
            torch.cat([it(token[None], cache=cache).logits for token in ids.T])
            for it, cache in zip((model, twin), caches, strict=True)
        )
    assert (ours - theirs).norm() / theirs.norm() < 1e-2
    assert not layer_calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_of_16_bits_is_closer_to_float32_than_its_twin_is(dtype, layer_calls):
    model, twin = pair()
    truth = copy.deepcopy(twin.to(dtype)).float()
    assert "decoder" in bitlathe.explain(model.to(dtype)).kernel
    with torch.no_grad():
        ours, theirs, true = (it(prompt(2, 40)).logits for it in (model, twin, truth))
    assert ours.dtype == dtype
    assert (ours - true).norm() < (theirs - true).norm()


def test_widths_may_differ_between_projections_and_some_may_be_float(layer_calls):
    model = build("Qwen3")
    twin = copy.deepcopy(model)
    bitlathe.quantize(model, exact=True, group_size=32)
    for bits, layer in enumerate(model.model.layers.modules()):
        if isinstance(layer, torch.nn.Linear):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            options = {"bits": bits % 8 + 1, "group_size": 16 << bits % 3, "exact": True}
            layer.weight = bitlathe.nn.Linear.from_float(plain, **options).weight
    model.model.layers[0].self_attn.k_proj = torch.nn.Linear(64, 64, bias=False)
    assert "decoder" in bitlathe.explain(model).kernel
    layer_calls.clear()
    assert_same_generation(model, fill_from(twin, model), prompt())
    assert not layer_calls


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 8, "repetition_penalty": 1.3, "num_return_sequences": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 16},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_to_generate(each, options):
    assert_same_generation(*each, prompt(tokens=56), 20, **options)


def test_one_model_drafts_for_another(gemma, layer_calls):
    (model, twin), (draft, _) = gemma, planned(layer_calls, "Gemma3")
    ours = generate(model, prompt(tokens=30), 20, assistant_model=draft)
    assert torch.equal(ours.sequences, generate(twin, prompt(tokens=30), 20).sequences)


def test_a_left_padded_batch(each):
    mask = torch.arange(70) >= torch.tensor([[0], [5], [66]])
    assert_same_generation(*each, prompt(3, 70), attention_mask=mask.long())


def test_a_prompt_of_several_chunks(each):
    assert_same_logits(*each, input_ids=prompt(3, 333))
    assert_same_logits(*each, input_ids=prompt(1, 600))


def test_embeddings_and_positions_may_be_given(gemma):
    positions = torch.tensor([[3, 4, 9, 200], [0, 1, 1, 2]])
    assert_same_logits(*gemma, inputs_embeds=torch.randn(2, 4, 64), position_ids=positions)


def test_the_base_model_takes_arguments_in_order_and_returns_tuples(gemma):
    with torch.no_grad():
        ours, theirs = (it.model(prompt(), torch.ones(1, 9), return_dict=False) for it in gemma)
    assert (type(ours), len(ours)) == (tuple, len(theirs))
    assert error(ours[0], theirs[0]) < 1e-4


@pytest.mark.parametrize("way", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_a_cache_goes_its_own_way(each, way):
    model, twin = each
    with torch.no_grad():
        cache = model(start := prompt(tokens=70)).past_key_values
    for ending, held in (prompt(tokens=3), way(cache)), (prompt(tokens=4), cache):
        ids = torch.cat([start, ending], dim=1)
        ours = generate(model, ids, cache=held)
        assert error(torch.stack(ours.logits), torch.stack(generate(twin, ids).logits)) < 1e-4


def test_writing_after_a_crop_leaves_a_copy_alone(gemma):
    model, twin = gemma
    ids, cache = prompt(tokens=140), new_cache(model)
    with torch.no_grad():
        model(ids[:, :-1], cache=cache)
        other = copy.deepcopy(cache)
        cache.crop(-130)
        ours = model(prompt(tokens=100), cache=cache).logits
        theirs = twin(torch.cat([ids[:, :9], prompt(tokens=100)], dim=1)).logits[:, 9:]
        assert error(ours, theirs) < 1e-4
        assert error(model(ids[:, -1:], cache=other).logits, twin(ids).logits[:, -1:]) < 1e-4


@pytest.mark.parametrize(
    ("family", "with_config"), [("Gemma3", False), *((family, True) for family in WITH_STATE)]
)
def test_a_cache_passes_between_the_decoder_and_ordinary_code(family, with_config, layer_calls):
    model, twin = planned(layer_calls, family)
    ids, cache = prompt(2, 120), tf.DynamicCache(config=model.config if with_config else None)
    with torch.no_grad():
        parts = zip([model, twin] * 3, ids.split(20, dim=1), strict=True)
        logits = [it(part, cache=cache).logits for it, part in parts]
        assert error(torch.cat(logits, dim=1), twin(ids).logits) < 1e-4
    assert not layer_calls


def test_what_a_sliding_cache_has_forgotten_reaches_no_result(layer_calls, monkeypatch):
    model, twin = planned(layer_calls, "Mistral", exact=False)
    ids, cache, empty = prompt(tokens=120), tf.DynamicCache(config=model.config), torch.empty

    def poisoned(*args, **options):
        tensor = empty(*args, **options)
        return tensor.fill_(
            torch.nan if tensor.is_floating_point() else 255 * (tensor.itemsize == 1)
        )

    with torch.no_grad():
        twin(ids[:, :100], cache=cache)
        theirs = twin(ids).logits[:, 100:]
        monkeypatch.setattr(torch, "empty", poisoned)
        assert error(model(ids[:, 100:], cache=cache).logits, theirs) < 0.01
    assert not layer_calls


def test_a_caches_layers_are_the_twins(gemma):
    with torch.no_grad():
        ours, theirs = (it(prompt(2, 70)).past_key_values for it in gemma)
    for name in ("is_sliding", "is_compileable", "is_initialized"):
        assert getattr(ours, name) == getattr(theirs, name)
    for index in (0, 1):
        assert ours.get_mask_sizes(3, index) == theirs.get_mask_sizes(3, index)
    for our, their in zip(ours.layers, theirs.layers, strict=True):
        assert max(error(our.keys, their.keys), error(our.values, their.values)) < 1e-4


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_the_cache_holds_values_that_float16_cannot(scale, layer_calls):
    model = build("Mistral")
    with torch.no_grad():
        model.model.layers[1].self_attn.v_proj.weight *= scale
        model.model.layers[1].self_attn.o_proj.weight /= scale
    twin = copy.deepcopy(model)
    bitlathe.quantize(model, group_size=32)
    assert "decoder" in bitlathe.explain(model).kernel
    with torch.no_grad():
        assert error(model(prompt(1, 2)).logits, fill_from(twin, model)(prompt(1, 2)).logits) < 0.01


def test_threads_with_short_and_long_texts_each_have_their_own_frequencies():
    model, twin = pair("Phi3")
    prompts = [prompt(tokens=length) for length in (5, 60, 7, 80)] * 3
    with ThreadPoolExecutor(4) as pool:
        ours = list(pool.map(lambda ids: torch.stack(generate(model, ids).logits), prompts))
    for ids, logits in zip(prompts[:4] * 3, ours, strict=True):
        assert error(logits, torch.stack(generate(twin, ids).logits)) < 1e-4


@pytest.mark.parametrize("family", ["Qwen3_5", "Lfm2"])
@pytest.mark.parametrize("tokens", [1, 600])
def test_an_interrupted_step_does_not_advance_a_recurrent_state(family, tokens, monkeypatch):
    model, twin = pair(family)
    ids, plan = prompt(tokens=20 + tokens), BACKBONES.get(model.model)

    def interrupted(x, step, run=plan.run):
        result = run(x, step)
        if step.positions[-1] == 19 + tokens:
            raise KeyboardInterrupt
        return result

    with torch.no_grad():
        cache = model(ids[:, :20]).past_key_values
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(plan, "run", interrupted)
            model(ids[:, 20:], cache=cache)
        ours = model(ids[:, 20:], cache=cache).logits
        assert error(ours, twin(ids).logits[:, 20:]) < 1e-4


def test_two_threads_generate_from_one_model():
    model, twin = pair()
    prompts = [prompt(tokens=length) for length in (5, 6, 7, 8)]
    with ThreadPoolExecutor(2) as pool:
        ours = list(pool.map(lambda ids: generate(model, ids, 40).sequences, prompts))
    assert all(map(torch.equal, ours, (generate(twin, ids, 40).sequences for ids in prompts)))


@pytest.mark.parametrize("way", ["load", "from_pretrained", "deepcopy", "pickle"])
def test_every_way_to_get_a_model_has_the_decoder(way, tmp_path):
    model, _ = pair(exact=False)
    bitlathe.save(model, tmp_path)
    other = {
        "load": lambda: bitlathe.load(tmp_path),
        "from_pretrained": lambda: tf.AutoModelForCausalLM.from_pretrained(tmp_path),
        "deepcopy": lambda: copy.deepcopy(model),
        "pickle": lambda: pickle.loads(pickle.dumps(model)),
    }[way]()
    assert "decoder" in bitlathe.explain(other).kernel
    assert_same_logits(other, model)


def test_a_prompt_past_the_context_is_refused_and_the_cache_is_kept():
    model, _ = pair()
    with torch.no_grad():
        cache = model(prompt(tokens=1000)).past_key_values
        with pytest.raises(ValueError, match=r"reaches 1,025 tokens.* context is 1,024"):
            model(prompt(tokens=25), cache=cache)
    assert cache.get_seq_length() == 1000


def test_a_cache_that_cannot_fit_is_refused(monkeypatch):
    model, _ = pair()
    monkeypatch.setattr("bitlathe._engine.pool.free_bytes", lambda device: 1 << 20)
    with torch.no_grad(), pytest.raises(MemoryError, match=r"needs .* more.* smaller batch"):
        model(prompt(4000, 2))
