"""The head that remembers earlier batches and tunes itself. docs/self-tuning.md explains it."""
