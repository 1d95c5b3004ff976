"""Benchmarks: `speed` measures time and memory, and `accuracy` measures model quality.

`peers/` has the baseline implementations. The other modules are shared code.
"""
