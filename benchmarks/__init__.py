"""Benchmarks. Each module or package here that has a `main` is one: `python -m benchmarks NAME`."""
