"""Each private name of transformers' that we use, so that a release without one fails by name."""

import ast
import functools
import pkgutil

import pytest
import torch
import transformers
from internals.test_names import is_private, trees

GATEWAY = "bitlathe._base.transformers_internals"
MIRROR = "bitlathe._decoder", "bitlathe._families"
"""They follow the models' own code, and a step is compared with that before it is trusted."""

NAMES = """
transformers.cache_utils.get_layer_types_and_kwargs
transformers.conversion_mapping.get_model_conversion_mapping
transformers.core_model_loading.ConversionOps
transformers.core_model_loading.WeightConverter
transformers.core_model_loading.WeightRenaming
transformers.core_model_loading.dot_natural_key
transformers.core_model_loading.rename_source_key
transformers.core_model_loading.revert_weight_conversion
transformers.initialization.meta_device_safe_creation_ops
transformers.integrations.accelerate.get_device
transformers.integrations.gguf.gguf_tokenizer_mapping.GGUF_PRE_TOKENIZER_SPLITS
transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
transformers.models.rwkv.RwkvModel._rescale_layers
transformers.tokenization_utils_base.generate_merges
""".split()  # noqa: SIM905
DOCUMENTED = ("transformers.quantizers.", "transformers.utils.")
"""Its guides to writing a quantizer and to logging import from these."""

ATTRIBUTES = """
_from_config _get_dtype_plan _hf_peft_config_loaded _keys_to_ignore_on_load_unexpected
_keys_to_ignore_on_save _weight_conversions _is_hf_initialized config._decode_special_floats
config._experts_implementation config._experts_implementation_internal
""".split()  # noqa: SIM905
SHARED = {"_keep_in_fp32_modules", "_name_or_path"}
"""diffusers' models have these too."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8)
    transformers.MixtralForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("m"))
    return transformers.MixtralForCausalLM.from_pretrained(folder)


def imported(tree):
    """The names that a module takes from below transformers' top level."""
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    names = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
    return {name for name in names if name.startswith("transformers.") and name.count(".") > 1}


def mentioned(tree):
    """Attributes, and strings that may be given to `getattr`."""
    return {
        node.attr if isinstance(node, ast.Attribute) else str(node.value)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.Constant)
    }


@pytest.mark.parametrize("name", NAMES)
def test_transformers_has_the_name(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_model_has_the_attribute(model, name):
    *path, last = name.split(".")
    owner = model.lm_head.weight if last == "_is_hf_initialized" else model
    assert hasattr(functools.reduce(getattr, path, owner), last)


def test_one_module_uses_them_and_the_lists_are_whole(model):
    theirs = set(filter(is_private, dir(model) + dir(model.config))) - set(dir(torch.nn.Module()))
    listed = {*NAMES, *(name.rpartition(".")[2] for name in ATTRIBUTES)}
    found = {
        (module, name)
        for module, tree in trees().items()
        if not module.startswith(MIRROR)
        for name in imported(tree) | (mentioned(tree) & theirs) - SHARED
        if not name.startswith(DOCUMENTED) and not (module == GATEWAY and name in listed)
    }
    assert found == set()
