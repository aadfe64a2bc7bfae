"""How far a conclusion rests on the data being missing at random."""
