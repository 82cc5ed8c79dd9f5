"""Gauss–Newton fits beside other optimisers, at equal wall time."""
