"""Maximum likelihood and Bayes for incomplete normal data."""
