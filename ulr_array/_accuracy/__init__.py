"""Error estimates, and the fallback to a more careful solve when one is too large."""
