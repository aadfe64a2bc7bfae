"""A finished run's models, used on other rows."""
