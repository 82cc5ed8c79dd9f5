"""Validation, and the public functions that it guards."""
