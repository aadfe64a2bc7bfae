"""Regression fits and their posterior draws, written once on the table primitives."""
