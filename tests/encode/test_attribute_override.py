"""An override is undone after its block, and never applies to a missing attribute."""

from types import SimpleNamespace

import pytest

from encode.attribute_override import override_attribute


def test_original_is_restored_after_an_exception():
    library = SimpleNamespace(timeout=15)
    with pytest.raises(KeyError), override_attribute(library, "timeout", 0):
        assert library.timeout == 0
        raise KeyError
    assert library.timeout == 15


def test_missing_attribute_raises_before_the_block_runs():
    with pytest.raises(AttributeError), override_attribute(SimpleNamespace(), "timeout", 0):
        pytest.fail("The block ran without an effective override.")
