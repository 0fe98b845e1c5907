"""The optional packages that models need."""

from bitlathe_core import require_package


def require_transformers() -> None:
    """Raises an ImportError that names the extra, without importing anything."""
    require_package(
        "transformers", ">=5.27", module="transformers", fix='pip install "bitlathe[models]"'
    )
