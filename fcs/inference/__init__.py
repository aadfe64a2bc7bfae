"""From imputations or incomplete data to estimates, intervals and tests."""
