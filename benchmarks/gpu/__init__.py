"""The GPU report: benchmarks and tests on one card, or on a simulated one."""
