"""Starts real jobs, injects faults and computes the expected results, for tests and benchmarks."""
