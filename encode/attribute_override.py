"""Temporarily replaces an attribute of a library that has no setting for some behaviour."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets `owner.name` to `value` inside the block, and then restores the original.

    Args:
        owner: The module or class that defines the attribute.
        name: The attribute's name.
        value: Its temporary value.

    Raises:
        AttributeError: `owner` has no such attribute, as when a new version of the library has
            renamed it. The block then does not run, because the override would have no effect.
    """
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
