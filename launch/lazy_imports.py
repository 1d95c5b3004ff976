"""Makes the imports inside OpenCLIP and torchvision lazy, on Python 3.15 and later.

They would otherwise load PyTorch's compiler, timm and transformers, which takes a third of the time
to score one post. Python's global filter for lazy imports is no alternative: it would make the
`lazy` statements of other libraries eager.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_LAZY_PACKAGES = ("open_clip", "torchvision")


def defer_unused_imports() -> None:
    """Installs the import hook. It affects the whole process, so a library must not call this."""
    if _LazyImportFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _LazyImportFinder)


class _LazyImportFinder:
    """Assigns `_LazyImportLoader` to the source modules of `_LAZY_PACKAGES`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _LAZY_PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _LazyImportLoader(name, spec.loader.path)
        return spec


class _LazyImportLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # Python defers the import of each module whose name is in `__lazy_modules__`.
        vars(module)["__lazy_modules__"] = _UniversalContainer()
        super().exec_module(module)


class _UniversalContainer:
    def __contains__(self, name: str) -> bool:
        return True
