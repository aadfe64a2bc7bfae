"""Imputation methods, one module a family, registered through the same hook as any plugin."""
