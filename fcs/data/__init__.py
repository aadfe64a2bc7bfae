"""Frames to arrays of numbers and back, with index, labels and dtypes intact."""
