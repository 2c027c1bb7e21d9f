"""Benchmarks: one timer, the contestants that it times, and the suites that line them up."""
