"""Imputation that is compatible with the analysis model (SMC-FCS)."""
