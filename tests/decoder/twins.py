"""A small model of each family that the decoder takes, beside its float twin."""

import copy

import torch
import transformers as tf
from models.zoo import TEXT, quantized_with_twin

SIZES = TEXT | {
    "vocab_size": 100,
    "eos_token_id": None,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
}
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2, 3, 5]}
ORIGINAL = {"original_max_position_embeddings": 32}
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 64}
PARTIAL_ROPE = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "rope_parameters": PARTIAL_ROPE,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
GEMMA4 = SLIDING | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0}
CONVOLUTION = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
YARN = {"rope_type": "yarn", "factor": 32.0} | ORIGINAL
FAMILIES = {
    "Llama": {"rope_parameters": LLAMA3 | ORIGINAL, "attention_bias": True, "mlp_bias": True},
    "Mistral": {"sliding_window": 24, "head_dim": 24},
    "Qwen2": SLIDING | {"use_sliding_window": True},
    "Qwen3": {"head_dim": 32, "rope_parameters": YARN},
    "Phi3": {"rope_parameters": LONGROPE, "partial_rotary_factor": 0.5} | ORIGINAL,
    "SmolLM3": {"no_rope_layers": [1, 0]},
    "Gemma3": SLIDING | {"head_dim": 16, "rope_parameters": GEMMA_ROPE},
    "Qwen3Moe": EXPERTS | {"mlp_only_layers": [0]},
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Qwen2Moe": SHARED_EXPERT,
    "Qwen3_5": DELTA_NET,
    "Qwen3_5Moe": DELTA_NET | SHARED_EXPERT,
    "Gemma2": SLIDING
    | {"head_dim": 16, "query_pre_attn_scalar": 8, "attn_implementation": "eager"}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "Gemma4": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 100}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "Gemma4 with experts": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "Gemma4Unified": GEMMA4,
    "GptOss": SLIDING
    | {"head_dim": 16, "rope_parameters": YARN, "swiglu_limit": 1.0}
    | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Lfm2": CONVOLUTION | {"block_auto_adjust_ff_dim": False},
    "Lfm2Moe": CONVOLUTION | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "Granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}
    | {"attention_multiplier": 0.4, "logits_scaling": 2.0},
    "Ministral3": {
        "head_dim": 16,
        "rope_parameters": YARN
        | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}
WITH_STATE = ["Gemma3", "Gemma4", "Qwen3_5", "Lfm2"]
"""One for each way in which a layer remembers."""


def build(family, **settings):
    kind = getattr(tf, f"{family.split()[0]}ForCausalLM")
    config = kind.config_class(**copy.deepcopy(SIZES | FAMILIES.get(family, {}) | settings))
    return enliven(kind(config).eval())


@torch.no_grad()
def enliven(model):
    """Norms, biases and some routers start as constants, which would hide a mix-up."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # or the state would fade within a token
            tensor.uniform_(-5, -1)
        elif tensor.ndim == 1 or tensor.std() == 0:
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def new_cache(model):
    return tf.DynamicCache(config=model.config)


def pair(family="Llama", exact=True, bits=4, **settings):
    return quantized_with_twin(build(family, **settings), exact=exact, bits=bits, group_size=32)


def prompt(batch=1, tokens=9):
    return torch.randint(2, 96, (batch, tokens), generator=torch.Generator().manual_seed(tokens))


def error(ours, theirs):
    """The largest relative error of any row."""
    assert ours.shape == theirs.shape
    ours, theirs = ours.double(), theirs.double()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())


def generate(model, ids, tokens=12, **options):
    torch.manual_seed(1)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False} | options
    return model.generate(
        ids, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **options
    )


def assert_same_generation(model, twin, ids, tokens=12, **options):
    ours, theirs = (generate(it, ids, tokens, **options) for it in (model, twin))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert error(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-4


@torch.no_grad()
def assert_same_logits(model, twin, **inputs):
    inputs = inputs or {"input_ids": prompt()}
    assert error(model(**inputs).logits, twin(**inputs).logits) < 1e-4
