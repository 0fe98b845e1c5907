"""The logits that the real llama.cpp finds for a file."""

import llama_cpp
import torch


def in_llama_cpp(path, tokens):
    """On its own float32 copy of the file, so that it rounds no activations."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.allow_requantize = llama_cpp.LLAMA_FTYPE_ALL_F32, True
    floats = path.with_name("float32.gguf")
    assert not llama_cpp.llama_model_quantize(bytes(path), bytes(floats), settings)
    options = {"n_ctx": 256, "logits_all": True, "verbose": False, "type_k": 0, "type_v": 0}
    model = llama_cpp.Llama(str(floats), n_threads=1, n_threads_batch=1, **options)
    model.eval(tokens[0].tolist())
    return torch.tensor(model.scores[: tokens.numel()])
