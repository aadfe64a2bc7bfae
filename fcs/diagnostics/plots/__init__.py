"""Diagnostic plots. Each returns its matplotlib figure."""
