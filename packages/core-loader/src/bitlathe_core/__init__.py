"""Library loading, and all that bitlathe's backends share."""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` would cost more than all the rest.
if TYPE_CHECKING:
    from bitlathe_core._loader.library import Library, load_library
    from bitlathe_core._loader.native import import_native, include_folder
    from bitlathe_core._loader.packages import require_package
    from bitlathe_core._loader.report import Attempt, LibraryNotFound
    from bitlathe_core._loader.spec import LibrarySpec

__all__ = [
    "Attempt",
    "Library",
    "LibraryNotFound",
    "LibrarySpec",
    "import_native",
    "include_folder",
    "load_library",
    "require_package",
]

_MODULES = {
    "Attempt": "report",
    "Library": "library",
    "LibraryNotFound": "report",
    "LibrarySpec": "spec",
    "import_native": "native",
    "include_folder": "native",
    "load_library": "library",
    "require_package": "packages",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            import_module(f"{__name__}._loader.{_MODULES[name]}"), name
        )
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
