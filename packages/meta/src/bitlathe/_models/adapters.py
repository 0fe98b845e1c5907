"""Running a model with a PEFT adapter beside its quantized weights."""

from __future__ import annotations

from typing import Any

from bitlathe_core import require_package
from bitlathe_core.errors import CheckpointError


def read_adapter(name: str) -> Any:
    """Its config, so that most faults are found before the model loads."""
    require_package("peft", module="peft")
    from peft import PeftConfig

    try:
        config = PeftConfig.from_pretrained(name)
    except Exception as error:  # peft passes on the errors of JSON, the Hub and its own configs
        raise _unreadable(name, error) from error
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError(
            f"the adapter {name} acts on the prompt, which is not supported; name one that only "
            "changes layers, such as a plain LoRA"
        )
    return config


def attach_adapter(model: Any, name: str, config: Any) -> Any:
    """The adapter is not merged, since rounding the sum would lose most of it."""
    return wrap_with_adapter(model, name, config).get_base_model().eval()


def wrap_with_adapter(model: Any, name: str, config: Any) -> Any:
    from peft import PeftModel

    config.inference_mode = True
    try:
        wrapper = PeftModel(model, config)
        result = wrapper.load_adapter(name, "default", torch_device=str(model.device))
    except Exception as error:
        raise _unreadable(name, error) from error
    # peft would only warn, and run a part of the adapter.
    if strays := [*result.missing_keys, *result.unexpected_keys]:
        raise CheckpointError(
            f"the adapter {name} does not fit this model at {strays[0]}; name the model that it "
            "was trained on"
        )
    return wrapper


def _unreadable(name: str, error: Exception) -> CheckpointError:
    cause = " ".join(str(error).split())[:400]
    return CheckpointError(f"the adapter {name} cannot be loaded: {cause}")
