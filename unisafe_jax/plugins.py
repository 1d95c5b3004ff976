"""Discovers plug-ins, so that a new head, table format or report section is one new file."""

import importlib
import pkgutil
from functools import cache
from types import ModuleType


@cache
def import_submodules(package: str) -> list[ModuleType]:
    """Imports and returns the direct submodules of the named `package`, sorted by name."""
    submodules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{submodule.name}") for submodule in submodules]
