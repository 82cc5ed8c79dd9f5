"""The experiments of "A representation-focused training algorithm for deep networks"."""
