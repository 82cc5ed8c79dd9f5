"""Benchmarks and accuracy checks. Run each with `python -m validation.NAME`."""
