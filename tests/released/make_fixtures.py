"""Writes one of each thing that users can store, with the installed bitlathe.

    python tests/released/make_fixtures.py FOLDER [generated]

Run it once for a new stored format, with the oldest supported torch, whose files the later ones
read. Never write an existing folder again: it stands for the files that users have.
Expected values come from the numpy oracle and from float twins.
"""

import sys
from pathlib import Path

import torch
import transformers as tf
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

from models.zoo import IDS, TEXT, quantized_with_twin
from released.modules import Net
from weights.oracle import random_parts, values

import bitlathe


def main(folder):
    torch.manual_seed(0)
    expected = {"transformers": tf.__version__}

    def store(name, value, result):
        torch.save(value, folder / f"{name}.pt")
        expected[name] = result.detach().float()

    perm = torch.randperm(40)
    parts = random_parts((5, 40), 3, 16)
    weight = bitlathe.QuantizedWeight.from_codes(*parts, bits=3, group_size=16, perm=perm)
    store("weight", weight, values(weight))
    experts = bitlathe.quantize_weight(torch.randn(2, 3, 32), bits=5, group_size=None)
    store("experts", experts, values(experts))

    x = expected["x"] = torch.randn(3, 40)
    layer, twin = quantized_with_twin(nn.Linear(40, 6), bits=2, group_size=32)
    store("layer", layer, twin(x))
    store("parameter", layer.weight, twin.weight)

    small = TEXT | {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
    small |= {"num_hidden_layers": 1, "tie_word_embeddings": True}
    tokens = {"bos_token_id": 0, "eos_token_id": 1}
    for name, model in {
        "mixtral": tf.MixtralForCausalLM(tf.MixtralConfig(**small, num_local_experts=2)),
        "gpt2": tf.GPT2LMHeadModel(
            tf.GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, **tokens)
        ),
    }.items():
        model, twin = quantized_with_twin(model.eval(), group_size=16)
        store(name, model, twin(IDS).logits)

    net, twin = quantized_with_twin(Net(), group_size=32)
    store("state-dict", net.state_dict(), twin(IDS))
    program = torch.export.export(net, (IDS,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for name, each in {"exported": program, "decomposed": program.run_decompositions()}.items():
        for node in each.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(each, folder / f"{name}.pt2")

    results = {
        "report": bitlathe.quantize(nn.Sequential(nn.Linear(16, 2), nn.Conv1d(1, 1, 1))),
        "explanation": bitlathe.explain(bitlathe.linear, x, weight),
        "status": bitlathe.backends()[-1],
        "config": bitlathe.BitlatheConfig(bits=3, skip=["lm_head"]),
    }
    torch.save(results, folder / "results.pt")
    torch.save(expected, folder / "expected.pt")


def generated(folder):
    """Models that have run in the native decoder, and the caches that they filled."""
    torch.manual_seed(0)
    small = TEXT | {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    small |= {"tie_word_embeddings": True}
    sliding = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    expected = {"transformers": tf.__version__}
    for name, model in {
        "llama": tf.LlamaForCausalLM(tf.LlamaConfig(**small)),
        "gemma3": tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**small, **sliding)),
        "gemma2": tf.Gemma2ForCausalLM(tf.Gemma2Config(**small, **sliding)),  # in pieces
    }.items():
        model, twin = quantized_with_twin(model.eval(), group_size=16)
        with torch.no_grad():
            model.generate(IDS[:1], max_new_tokens=4, do_sample=False)
            cache = model(IDS[:, :-1]).past_key_values
            torch.save({"model": model, "cache": cache}, folder / f"generated-{name}.pt")
            expected[name] = twin(IDS).logits
    torch.save(expected, folder / "generated-expected.pt")


if __name__ == "__main__":
    (generated if sys.argv[2:] else main)(Path(sys.argv[1]))
