"""The `ulr-array` command."""
