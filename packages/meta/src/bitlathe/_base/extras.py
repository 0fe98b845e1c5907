"""The optional packages: asking about them without importing them."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from bitlathe_core import require_package


def require_transformers() -> None:
    """Raises an ImportError that names the extra."""
    require_package(
        "transformers", ">=5.27", module="transformers", fix='pip install "bitlathe[models]"'
    )


def require_server() -> None:
    for name in ("starlette", "pydantic", "uvicorn", "prometheus_client", "transformers"):
        require_package(name, module=name, fix='pip install "bitlathe[serve]"')


def beside_language_model(model: nn.Module) -> set[nn.Module]:
    """The modules of a transformers model's towers for images and sound, projectors and drafter."""
    pretrained: Any = model
    if not is_pretrained(model):
        return set()
    modules = set(getattr(model, "mtp", nn.ModuleList()).modules())
    config = pretrained.config
    if any(getattr(config, f"{kind}_config", None) for kind in ("vision", "audio")):
        language = {*pretrained.get_decoder().modules(), pretrained.get_output_embeddings()}
        modules |= {module for module in model.modules() if module not in language}
    return modules


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a transformers model."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)
