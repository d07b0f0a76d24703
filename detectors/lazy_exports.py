"""Import the public names of a package on first use."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def build_lazy_getattr(package: str, module_by_export: Mapping[str, str]) -> Callable[[str], Any]:
    """Return the `__getattr__` of `package`, which imports each name from its submodule."""

    def get_export(name: str) -> Any:
        if name not in module_by_export:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{module_by_export[name]}"), name)

    return get_export
