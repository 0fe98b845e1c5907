"""Qwen3.5's MTP layer drafts as transformers' general one does, and pays once it is trained."""

import copy

import numpy as np
import pytest
import torch
from decoder.twins import build, enliven
from engine.driving import Alone, add, drain, text
from models.zoo import edit_tensors
from torch.nn.functional import cross_entropy
from transformers.modeling_layers import MtpLayer

import bitlathe
from bitlathe._engine.scheduler import Scheduler

NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def their_layer(model):
    """A copy of the last layer's class, which has full attention."""
    return MtpLayer(model.config, type(model.model.layers[1]), type(model.model.norm), 1).eval()


def their_states(model, layer, tokens, states):
    positions = torch.arange(tokens.shape[1])[None]
    angles = model.model.rotary_emb(states, positions.expand(3, len(tokens), -1))
    return layer(model.model.embed_tokens(tokens), states, angles, None, positions, None)


def saved_and_loaded(model, layer, folder, **options):
    model.save_pretrained(folder)
    own = {
        f"mtp.{NAMES[key.partition('.')[0]]}.{key.partition('.')[2]}": tensor
        for key, tensor in layer.state_dict().items()
    }
    edit_tensors(folder, lambda tensors: tensors.update(own))
    config = bitlathe.transformers.BitlatheConfig(bits=8, **options)
    return type(model).from_pretrained(folder, quantization_config=config)


def test_its_logits_are_those_of_transformers_layer(tmp_path, drafted_logits):
    torch.manual_seed(0)
    twin = build("Qwen3_5")
    layer = enliven(their_layer(twin))
    model = saved_and_loaded(twin, layer, tmp_path, exact=True)
    twin = copy.deepcopy(model)
    bitlathe.dequantize(twin)
    for theirs, ours in NAMES.items():
        setattr(layer, theirs, twin.mtp.get_submodule(ours))

    scheduler, ours = Scheduler(model), drafted_logits
    sequence = add(scheduler, text(300), 9)
    while not sequence.tokens:
        scheduler.step()
    [job], drafter = scheduler._running, scheduler.models.speculator._drafter
    ours.clear()
    first, _ = drafter.guess({job: []})[job]
    drafter.guess({job: [first]})

    with torch.no_grad():
        tokens = torch.tensor([[*job.tokens, first]])
        states = twin.model(tokens[:, :-2]).last_hidden_state
        once = their_states(twin, layer, tokens[:, 1:-1], states)[:, -1:]
        twice = their_states(twin, layer, tokens[:, 1:], torch.cat([states, once], 1))[:, -1:]
        expected = twin.lm_head(torch.cat([once, twice], 1))[0]
    np.testing.assert_allclose(np.array(ours), expected, atol=2e-4)


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
def test_a_trained_one_saves_most_steps(family, tmp_path):
    """The text counts upwards, so no token has come before and a lookup finds nothing."""
    torch.manual_seed(0)
    model = build(family)
    layer = their_layer(model)
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.05)
    optimizer = torch.optim.Adam([*model.parameters(), *layer.parameters()], 5e-3)
    for _ in range(50):
        tokens = (torch.randint(100, (16, 1)) + torch.arange(10)) % 100
        states = model.model(tokens[:, :-2], use_cache=False).last_hidden_state
        drafted = their_states(model, layer, tokens[:, 1:-1], states)
        logits = model.lm_head(torch.cat([states, drafted])).flatten(0, 1)
        optimizer.zero_grad()
        cross_entropy(logits, torch.cat([tokens[:, 1:-1], tokens[:, 2:]]).flatten()).backward()
        optimizer.step()

    model = saved_and_loaded(model, layer, tmp_path)
    scheduler = Scheduler(model)
    sequences = [add(scheduler, list(range(start, start + 4)), 60) for start in (3, 20)]
    assert drain(scheduler) < 30
    for sequence in sequences:
        assert sequence.accepted_tokens > 0.7 * sequence.drafted_tokens
        Alone(model).assert_same_bits(sequence)
