"""SGD on random features: the rates of the theorem, and the behaviour on real data."""
