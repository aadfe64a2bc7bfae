"""Bias and coverage of pooled intervals, by simulation: ``python -m benchmarks.validity``."""
