"""The conformance suite for imputation methods."""

from fcs.testing.suite import CHECKS, ConformanceError, check_method

__all__ = ["CHECKS", "ConformanceError", "check_method"]
