"""Losses other than the squared one: one Newton step in `step`, and a converged fit in `fit`."""
