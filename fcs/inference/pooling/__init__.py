"""Analysing each completed table, and pooling the results."""
