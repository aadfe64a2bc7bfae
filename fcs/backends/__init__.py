"""Everything whose cost grows with the rows, as primitives over a batch of chains."""
