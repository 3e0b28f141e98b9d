"""Starts the benchmarks' processes and reports what they measure."""
