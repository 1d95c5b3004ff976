"""Resolves --variants, including the fallback system, which combines three other variants."""

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.models.registry import FALLBACK_VARIANT, VariantRegistry
from unisafe_jax.training.config import TrainConfig

# The fallback system has no weights. It routes each post by its modalities: both, image, text.
FALLBACK_COMPONENTS = ("late_fusion", "image_only", "text_only")


def resolve_variant_names(config: TrainConfig, registry: VariantRegistry) -> tuple[str, ...]:
    """Returns the names in --variants, followed by the components that the fallback system needs.

    Raises:
        UserError: A name is unknown, or a --NAME_weight flag matches no variant's loss term.
    """
    known_names = [*registry, FALLBACK_VARIANT]
    if unknown_names := [name for name in config.variants if name not in known_names]:
        raise UserError(
            f"--variants: {format_list(unknown_names)} is unknown. Choose from: "
            f"{format_list(known_names, 20)}."
        )
    components = [part for name in config.variants for part in get_components(name)]
    names = tuple(dict.fromkeys([*config.variants, *components]))
    weight_flags = {
        f"{term}_weight" for name in components for term in registry[name].head.loss_weights
    }
    if unused_flags := sorted(config.loss_weights.keys() - weight_flags):
        raise UserError(f"--{unused_flags[0]} matches no loss term of {format_list(names)}.")
    return names


def get_components(name: str) -> tuple[str, ...]:
    """Returns the variants that must be trained for the variant `name`."""
    return FALLBACK_COMPONENTS if name == FALLBACK_VARIANT else (name,)
