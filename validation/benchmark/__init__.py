"""The public calls, timed beside what a careful user would write."""

import os

# JAX would otherwise take most of a GPU's memory from its rivals.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
