"""Maps file names, directory names and cell values to split names."""

import re
from unicodedata import normalize

_SPLIT_BY_ALIAS = {
    "train": "train",
    "training": "train",
    "dev": "dev",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
    "eval": "dev",
    "test": "test",
    "testing": "test",
}
# Hateful Memes has dev_seen, dev_unseen, test_seen and test_unseen.
_SPLIT_QUALIFIERS = ("seen", "unseen")


def infer_split_name(name: str) -> str | None:
    """Returns the split that the words of `name` mention, or None unless there is exactly one.

    `Validation_meme_dataset` gives `dev`, `test_seen` gives `test_seen`, and `posts` gives None.
    """
    without_camel_case = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.findall(r"[a-z]+", without_camel_case.lower())
    splits = {_SPLIT_BY_ALIAS[word] for word in words if word in _SPLIT_BY_ALIAS}
    if len(splits) != 1:
        return None
    qualifiers = [word for word in words if word in _SPLIT_QUALIFIERS]
    return "_".join([*splits, *qualifiers])


def normalize_split_name(value: str) -> str:
    """Returns a split column's value in lower case, with an alias such as `val` resolved."""
    name = normalize("NFKC", value).strip().casefold().rstrip(".")
    return _SPLIT_BY_ALIAS.get(name, name)


def match_split_alias(name: str) -> str | None:
    """Returns the split only if the whole of `name` is an alias of it.

    The --data directory needs this stricter rule, as its name may be `my test` for other reasons.
    """
    return _SPLIT_BY_ALIAS.get(name.casefold())
