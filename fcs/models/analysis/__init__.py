"""Analysis models with R's numbers and term names."""
