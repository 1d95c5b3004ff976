"""Time and memory benchmarks. Run them with: python -m benchmarks.speed.run"""
