"""Calls the probe that the first argument names, and prints its result."""

import pkgutil
import sys

if __name__ == "__main__":
    probe_name, *arguments = sys.argv[1:]
    print(pkgutil.resolve_name(f"benchmarks.probes.{probe_name}")(*arguments))
