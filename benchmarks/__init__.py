"""Benchmarks of asyncloader beside its peers. See docs/internals/benchmarks.md."""
