"""The embedding store: its splits, their annotations, and the search for near-duplicates."""
