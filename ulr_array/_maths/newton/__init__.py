"""Losses other than the squared one: a Newton step in `routes`, a converged fit in `fit`."""
