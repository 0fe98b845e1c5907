"""The optional packages: asking about them without importing them."""

from __future__ import annotations

import sys

from torch import nn

from bitlathe_core import require_package


def require_transformers() -> None:
    """Raises an ImportError that names the extra."""
    require_package(
        "transformers", ">=5.27", module="transformers", fix='pip install "bitlathe[models]"'
    )


def require_server() -> None:
    for name in ("fastapi", "uvicorn", "transformers"):
        require_package(name, module=name, fix='pip install "bitlathe[serve]"')


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a transformers model."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)
