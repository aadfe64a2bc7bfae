"""Estimators that need no chained equations, and their comparison."""
