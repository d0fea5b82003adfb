"""Benchmarks of asyncloader beside its peers. See docs/benchmarks.md."""
