"""Whole fits of networks, curves and probes: their arguments, results, progress and plots."""
