"""A hateful-meme detector that keeps working when a post's image or text is missing.

Each command is a function here. Its keyword arguments are the command's flags, `preset` and
`flagfile` among them, and it returns a list of plain dictionaries. See docs/python.md.
"""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from encode.options import Hardware
    from unisafe_jax.errors import UserError
    from unisafe_jax.jobs.compare import compare
    from unisafe_jax.jobs.evaluate import evaluate
    from unisafe_jax.jobs.export import export
    from unisafe_jax.jobs.finetune import finetune
    from unisafe_jax.jobs.label import label
    from unisafe_jax.jobs.loading import load
    from unisafe_jax.jobs.logits import logits
    from unisafe_jax.jobs.predict import predict
    from unisafe_jax.jobs.report import report
    from unisafe_jax.jobs.serve import serve
    from unisafe_jax.jobs.train import train
    from unisafe_jax.posts.item import Item
    from unisafe_jax.runs.policy import Policy
    from unisafe_jax.serving.results import Score
    from unisafe_jax.serving.scorer import Scorer

__version__ = "0.1.0"
__all__ = [
    "Hardware",
    "Item",
    "Policy",
    "Score",
    "Scorer",
    "UserError",
    "compare",
    "evaluate",
    "export",
    "finetune",
    "label",
    "load",
    "logits",
    "predict",
    "report",
    "serve",
    "train",
]
# Every other name in __all__ is defined in the module `unisafe_jax.jobs.NAME`.
_EXPORT_MODULES = {
    "Hardware": "encode.options",
    "Item": "unisafe_jax.posts.item",
    "Policy": "unisafe_jax.runs.policy",
    "Score": "unisafe_jax.serving.results",
    "Scorer": "unisafe_jax.serving.scorer",
    "UserError": "unisafe_jax.errors",
    "load": "unisafe_jax.jobs.loading",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    # The imports are lazy, so that export and --help do not import JAX.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _check_encode_package()
    module_name = _EXPORT_MODULES.get(name, f"unisafe_jax.jobs.{name}")
    return getattr(importlib.import_module(module_name), name)


def _check_encode_package() -> None:
    """Raises ImportError if a user's module shadows this project's top-level package `encode`."""
    spec = importlib.util.find_spec("encode")
    if spec and spec.origin and Path(spec.origin).parent.parent != Path(__file__).parent.parent:
        raise ImportError(
            f"{spec.origin} hides our own package `encode`, because it comes first on sys.path. "
            "Rename it."
        )
